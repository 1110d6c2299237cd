"""The schedule, with copies to and from the host put in. Plain Python."""

from collections.abc import Hashable

from tsharded.runtime.schedule import Action, Actions, Schedule, Stream, Verb


class OffloadSchedule(Schedule):
    """Uploads one unit ahead of the prefetch, and keeps at most one download in flight.

    A copy needs the two waits that a collective does, and the host joins in. It waits for a
    download before it reads the gradients, and for the last upload before it leaves a pass, after
    which anyone may write to the masters.
    """

    def __init__(self, single_rank: bool) -> None:
        super().__init__(single_rank)
        self._staged: int | None = None
        self._last_upload: int | None = None
        self._downloading: int | None = None
        self._seen: set[int] = set()

    def pass_starts(self, kind: Hashable) -> None:
        super().pass_starts(kind)
        self._seen = set()

    def unit_starts(self, unit: int, gathers: bool) -> Actions:
        self._seen |= {unit, ~unit}  # With either of its cargoes.
        actions = self._with_copies(super().unit_starts(unit, gathers))
        if self._staged in self._seen:
            actions += self._drop_upload()
        # A unit that has started in this pass may yet edit its weights, so it is not read early.
        expected = (visit.unit for visit in self._past()[self._cursor :] if visit.gathers)
        # A single rank prefetches nothing, so its upload is for the very next unit.
        if self._single_rank or next(expected, None) == self._prefetched:
            later = next(expected, None)
            if later is not None and later != self._prefetched and later not in self._seen:
                actions += self._start_upload(later)
        return actions

    def drop_prefetch(self) -> Actions:
        actions = super().drop_prefetch() + self._drop_upload()
        unit, self._last_upload = self._last_upload, None
        if unit is not None:
            actions += (Action(Verb.WAIT, unit, Stream.HOST, after=Verb.UPLOAD),)
        return actions

    def gradients_ready(self, unit: int) -> Actions:
        return self._with_copies(super().gradients_ready(unit))

    def gradients_needed(self) -> Actions:
        return self._with_copies(super().gradients_needed()) + self._finish_download()

    def _with_copies(self, actions: Actions) -> Actions:
        result: Actions = ()
        for action in actions:
            unit = action.unit
            if action.verb is Verb.PACK:
                result += self._start_upload(unit)
                wait, unstage = self._drop_upload()
                result += (wait, action, unstage)
            elif action.verb is Verb.DELIVER:
                # The device has a unit's backward to get on with while the host waits here.
                result += (*self._finish_download(), action)
                result += (
                    Action(Verb.WAIT, unit, Stream.DOWNLOAD, after=Verb.DELIVER),
                    Action(Verb.DOWNLOAD, unit, Stream.DOWNLOAD),
                )
                self._downloading = unit
            else:
                result += (action,)
        return result

    def _start_upload(self, unit: int) -> Actions:
        if self._staged == unit:
            return ()
        dropped = self._drop_upload()
        self._staged = self._last_upload = unit
        return (
            *dropped,
            Action(Verb.STAGE, unit),
            Action(Verb.WAIT, unit, Stream.UPLOAD, after=Verb.STAGE),
            Action(Verb.UPLOAD, unit, Stream.UPLOAD),
        )

    def _drop_upload(self) -> Actions:
        unit, self._staged = self._staged, None
        if unit is None:
            return ()
        return Action(Verb.WAIT, unit, after=Verb.UPLOAD), Action(Verb.UNSTAGE, unit)

    def _finish_download(self) -> Actions:
        unit, self._downloading = self._downloading, None
        if unit is None:
            return ()
        wait = Action(Verb.WAIT, unit, Stream.HOST, after=Verb.DOWNLOAD)
        return wait, Action(Verb.SETTLE, unit, Stream.HOST)
