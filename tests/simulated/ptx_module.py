"""The PTX module into which the tests put their instructions."""

# Thread %r0 finds the address of its own 8 bytes of each of four arrays in %rd0 to %rd3.
MODULE = """
.version 8.8
.target sm_90a
.address_size 64
.extern .shared .align 16 .b8 smem[];
.visible .entry test(.param .u64 p0, .param .u64 p1, .param .u64 p2, .param .u64 p3) {
  .reg .pred %p<4>; .reg .b16 %rs<4>; .reg .b32 %r<8>; .reg .b64 %rd<8>;
  mov.u32 %r0, %tid.x; mov.u32 %r1, %ctaid.x; mov.u32 %r2, %ntid.x;
  mad.lo.u32 %r0, %r1, %r2, %r0;
  ld.param.u64 %rd0, [p0]; mad.wide.u32 %rd0, %r0, 8, %rd0;
  ld.param.u64 %rd1, [p1]; mad.wide.u32 %rd1, %r0, 8, %rd1;
  ld.param.u64 %rd2, [p2]; mad.wide.u32 %rd2, %r0, 8, %rd2;
  ld.param.u64 %rd3, [p3]; mad.wide.u32 %rd3, %r0, 8, %rd3;
  BODY
}
"""
