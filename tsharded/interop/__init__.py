"""What tsharded knows of transformers, PEFT, Accelerate and Transformer Engine."""
