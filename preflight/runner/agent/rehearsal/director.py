"""Deciding at the end of each step whether the script goes on, jumps ahead or is done."""

from __future__ import annotations

import re
import threading
import time
from types import FrameType
from typing import Any, Callable, NoReturn

import torch

from ...events import Evaluated, Finished, FirstStepsEnded, Jumped, Progressed, Saved, SaveEnded, ScriptEnded
from .. import barrier, first_steps, frames, hooks, ranks
from ..channel import ask, is_answered, send, settings, slot
from ..observers import journal
from . import conditions, counters, feeds, files, stack
from .agreement import Agreement
from .counters import Counter
from .evaluations import Evaluation
from .feeds import Data, Feed
from .listening import Listener
from .memories import Memories
from .repeats import Repeats
from .schedule import Schedule
from .timeline import Limit, Timeline

MOST_WALKED_STEPS, MOST_WALKED_SECONDS = 400, 30.0  # without a jump. Seconds are of CPU time
MOST_SECONDS = 240.0

# A loss that is made up never improves, so these would end the run long before its last step.
_PATIENCE = re.compile(r"patien|no_?improv|bad_epoch|since_(best|improv)|wait_count|early_?stop|trigger_times", re.I)

_BEST_STEP = re.compile(r"best_(epoch|step|iter)", re.I)
ENDLESS_PATIENCE = 10**6


def install() -> None:
    """Direct this process from now on."""
    director = _Director()
    feeds.install(director.is_rehearsing)
    hooks.step_ends.connect(director.on_step)
    hooks.backward_starts.connect(director.on_backward)
    hooks.batch_wanted.connect(director.on_batch)
    hooks.mode_changes.connect(director.on_mode)
    hooks.saved.connect(director.on_save)
    files.on_numbered_write(director.on_write)
    ranks.at_end.insert(0, director.on_end)


class _Director:
    def __init__(self) -> None:
        self._timeline = Timeline(settings().steps - 1)
        self._memories, self._agreement = Memories("training"), Agreement()
        self._listener: Listener | None = None
        self._step = self._backward_passes = 0  # the step of the whole run, with those that were skipped
        self._evaluations, self._saves, self._writes = Schedule(), Schedule(), Schedule()
        self._has_evaluated = self._has_saved = self._has_written = False  # since the last step
        self._is_about_to_evaluate = False
        self._evaluation: Evaluation | None = None
        self._evaluated_feeds: dict[Data, Feed] = {}
        self._repeats = Repeats(self._begin_without_loader)
        self._training_feeds: dict[Data, Feed] = {}
        self._patience: dict[str, int] = {}
        self._has_cut_a_stream = False
        self._began_at = self._jumped_at = self._step_began_at = 0.0
        self._step_seconds = time.monotonic()  # of the quickest step
        self._walked_steps = 0
        self._to_see: dict[Schedule, bool] = {}  # whether the supervisor has yet to learn if old files are deleted
        self._steps_ahead = 0

    def is_rehearsing(self) -> bool:
        return self._listener is not None

    def on_backward(self) -> None:
        files.end_the_search()
        self._note_awaited_evaluation()
        self._backward_passes += 1
        self._repeats.forget()

    def on_mode(self, module: torch.nn.Module, is_training: bool) -> None:
        if is_training:
            self._note_awaited_evaluation()
        elif module._modules and any(weight.requires_grad for weight in module.parameters()):
            self._is_about_to_evaluate = True

    def _on_module_call(self, frame: FrameType) -> None:
        self._note_awaited_evaluation()
        self._repeats.on_call(frame)

    def _note_awaited_evaluation(self) -> None:
        """A `model.eval()` counts once anything follows it. Some scripts end with one."""
        if self._is_about_to_evaluate:
            self._is_about_to_evaluate = False
            self._note_evaluation()

    def _note_evaluation(self) -> None:
        """Before the first step there is no optimizer state, so an evaluation or a save then is not the hard one."""
        if self._step and not self._has_evaluated:
            self._has_evaluated = True
            send(Evaluated())

    def on_save(self) -> None:
        if self._step and not self._has_saved:
            self._has_saved = True
            send(Saved())

    def on_write(self) -> None:
        self._has_written = self._step > 0

    def on_batch(self, iterator: Any) -> None:
        """Tell a loader that feeds the steps from one that is evaluated on."""
        feed = getattr(iterator, "preflight_feed", None)
        if feed is None:
            return
        # One iterator may serve every evaluation, to keep its workers.
        was_evaluated_on = feed in self._evaluated_feeds.values() and feed.value > 1 and not feed.data.feeds_steps
        if not feed.value or (was_evaluated_on and feed.began[0] < self._step and not torch.is_grad_enabled()):
            feed.began, feed.first_place = (self._step, self._backward_passes), feed.value
        if feed.began[0] < self._step and feed.began[1] < self._backward_passes:
            feed.data.feeds_steps = True
            self._training_feeds[feed.data] = feed
            if self._listener:
                feed.scan(iterator)
        elif feed.began[1] == self._backward_passes and self._step > 1:
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and not (feed.data.feeds_steps and torch.is_grad_enabled()):
                self._before_evaluated_batch(feed, iterator)

    def _begin_without_loader(self, is_first: bool) -> Evaluation | None:
        self._note_evaluation()
        if self._step < settings().whole_evaluations_until:
            return None
        return Evaluation(None, self._step, self._agreement, is_first)

    def _before_evaluated_batch(self, feed: Feed, iterator: Any) -> None:
        self._repeats.forget()
        if feed.value:
            self._note_evaluation()
        if not self._evaluation or self._evaluation.feed is not feed:
            self._evaluation = Evaluation(feed, self._step, self._agreement, feed.data not in self._evaluated_feeds)
        if settings().rehearses and stack.is_supported() and self._step >= settings().whole_evaluations_until:
            self._evaluation.before_batch(iterator)
        self._evaluated_feeds[feed.data] = feed

    def on_step(self, number: int, optimizer: Any) -> None:
        self._step_seconds = min(self._step_seconds, time.monotonic() - self._step_began_at)
        self._close_interval()
        self._step += 1
        self._direct(number)
        self._step_began_at = time.monotonic()

    def _direct(self, number: int) -> None:
        if number < first_steps.count():
            return
        if not (settings().rehearses and stack.is_supported()) or (slot() and barrier.has_left(0)):
            self._finish(is_endless=False)
        running = frames.own_frames()
        if self._listener is None:
            _hold_after_first_steps()
            journal.forgive_waits()
            self._listener = _listener_beside_the_compiler(self._on_module_call)
            self._listener.start(running)
            self._began_at = self._jumped_at = time.process_time()
        self._listener.stop()
        self._repeats.on_step(running)
        self._tick(self._listener, running)
        self._listener.resume()

    def _close_interval(self) -> None:
        """Take note of what the script did between two steps."""
        self._evaluations.note(self._step, self._has_evaluated)
        self._saves.note(self._step, self._has_saved)
        self._writes.note(self._step, self._has_written and not self._has_saved)
        if self._has_evaluated and len(self._evaluations.happened) <= 2:  # its time is no sign of being stuck
            self._walked_steps, self._jumped_at = 0, time.process_time()
        self._show_the_disk()
        self._has_evaluated = self._has_saved = self._has_written = False
        self._evaluation = None

    def _show_the_disk(self) -> None:
        if (self._has_saved or self._has_written) and settings().rehearses and not slot():
            schedule = self._saves if self._has_saved else self._writes
            ahead = self._steps_ahead // (schedule.period(self._timeline.periods) or self._step)
            self._to_see[schedule] = ask(SaveEnded(self._step, ahead, is_checkpoint=self._has_saved))

    def _tick(self, listener: Listener, running: list[FrameType]) -> None:
        timeline, heard = self._timeline, listener.take(running)
        found = self._without_patience(counters.find(running))
        for data, feed in self._training_feeds.items():
            if not any(isinstance(counter, Feed) and counter.data is data for counter in found.values()):
                found[f"feed {id(data)}"] = feed  # a thread reads it ahead
        timeline.observe(found, heard.marks)
        del found
        self._memories.observe(heard.kept, timeline.depth)
        self._stop_at_next(self._evaluations, is_wanted=len(self._evaluations.happened) < 2)
        for schedule, is_wanted in self._to_see.items():
            self._stop_at_next(schedule, is_wanted)
        self._steps_ahead = timeline.horizon()
        limits = timeline.limits()
        if self._step < settings().walks_until or self._memories.needs_more_ticks(self._steps_ahead):
            limits = [limit._replace(rounds=0) for limit in limits]
        self._move(self._agreement.limits((self._step, -1), limits), running)
        timeline.release()
        self._memories.report(self._step)
        self._report()

    def _without_patience(self, found: dict[str, Counter]) -> dict[str, Counter]:
        """Hold each count of evaluations without progress. In `epoch - best_epoch > patience`, lift the limit."""
        for name in [name for name in found if _PATIENCE.search(name.partition(".")[2])]:
            counter = found[name]
            if not counter.is_number:
                continue
            if name not in self._patience:
                is_limit = name.endswith("patience") and counter.value > 1 and any(map(_BEST_STEP.search, found))
                self._patience[name] = ENDLESS_PATIENCE if is_limit else counter.value
            counter.advance(self._patience[name] - counter.value)
            del found[name]
        return found

    def _stop_at_next(self, schedule: Schedule, is_wanted: bool) -> None:
        period = schedule.period(self._timeline.periods) if is_wanted else None
        if period:
            due = schedule.happened[-1] + period
            self._timeline.stops.add(due + 1)

    def _move(self, limits: list[Limit], running: list[FrameType]) -> None:
        """Jump as far as can be; otherwise take another real step, while there is time for that."""
        has_nothing_ahead = self._timeline.is_outermost and limits[-1].rounds is None
        if has_nothing_ahead and any(map(_is_in_endless_loop, running)):
            self._finish(is_endless=True)
        for level in reversed(range(len(limits))):
            if rounds := limits[level].rounds:
                files.forgive_removals()
                self._memories.skip(level, rounds)
                send(Jumped(self._step, self._timeline.jump(level, rounds)))
                self._step, self._walked_steps, self._jumped_at = self._timeline.tick, 0, time.process_time()
                return
        if has_nothing_ahead:
            self._end_the_streams()
        self._walked_steps += 1
        now = time.process_time()
        is_stuck = self._walked_steps > MOST_WALKED_STEPS or now > self._jumped_at + MOST_WALKED_SECONDS
        if self._step < settings().walks_until:
            self._walked_steps, self._began_at, self._jumped_at = 0, now, now
        elif (is_stuck and self._walked_steps > 10) or now > self._began_at + MOST_SECONDS:
            self._finish(is_endless=False)

    def _end_the_streams(self) -> None:
        for data, feed in self._training_feeds.items():
            if data.length is None:
                feed.end_soon()
                self._has_cut_a_stream = True

    def _report(self, is_endless: bool = False) -> None:
        listener, periods = self._listener or Listener(), self._timeline.periods
        lost = {listener.lines[name] for name in self._timeline.unreached if name in listener.lines}
        progress = Progressed(
            step=self._step,
            evaluations=self._evaluations.count(self._step, periods),
            evaluation_batches=sum(feed.value - feed.first_place for feed in self._evaluated_feeds.values())
            + sum(self._repeats.batches.values()),
            saves=self._saves.count(self._step, periods),
            save_every=self._saves.known_period(periods),
            lost_lines=tuple(sorted(lost)),
            clock_lines=tuple(sorted(listener.clock_lines)),
            has_cut_a_stream=self._has_cut_a_stream,
            is_endless=is_endless,
            step_seconds=self._step_seconds,
        )
        send(progress)

    def _finish(self, is_endless: bool) -> NoReturn:
        self._report(is_endless)
        ranks.flush()
        journal.note(journal.STOP)
        send(Finished())
        barrier.leave()
        while True:  # until we are killed: unwinding would run `finally` blocks, which may save a checkpoint
            time.sleep(60)

    def on_end(self) -> None:
        if not self._step or not barrier.is_own_slot():
            return
        if self._listener:
            self._listener.stop()
        self._show_the_disk()
        self._evaluations.end(self._has_evaluated)
        self._saves.end(self._has_saved)
        self._report()
        journal.note(journal.END)
        send(ScriptEnded())
        barrier.leave()


def _hold_after_first_steps() -> None:
    """The answer comes once rank 0 is as far. If that skipped a step, it needs this rank in a collective first."""
    if slot():
        send(FirstStepsEnded())
        barrier.wait_unless_awaited(is_answered)
    else:
        ask(FirstStepsEnded())


def _listener_beside_the_compiler(on_module_call: Callable[[FrameType], None]) -> Listener:
    """torch.compile would otherwise try to compile the listener, which Python calls from within compiled code."""
    from torch._dynamo import disable, eval_frame

    for method in (Listener.on_call, Listener.on_return):
        eval_frame.skip_code(method.__code__)
    listener = Listener(disable)
    listener.watchers[torch.nn.Module.__call__.__code__] = disable(on_module_call)  # type: ignore[no-untyped-call]
    return listener


def _is_in_endless_loop(frame: FrameType) -> bool:
    names = {**frame.f_globals, **stack.variables(frame)}
    return conditions.is_in_endless_loop(conditions.source_of(frame.f_code), frame.f_lineno, names)
