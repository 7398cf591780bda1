"""One run of a plan."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence

from pullback._base.errors import ShapeError
from pullback._base.source import attributed_to, scope
from pullback._runtime import pending
from pullback._runtime.context import context
from pullback._tensor import generator
from pullback._tensor.applying import assign
from pullback.graph import Graph
from pullback.graph._program import AMBIENT, ambient_state
from pullback.plan._queues import Closed, Exchange, PlanError, Stopped
from pullback.plan._steps import Action, Part, Queue, Step
from pullback.plan._workspace import Workspace, described


def run(step: Step, workspace: Workspace) -> None:
    runner = _Runner()
    try:
        runner.step(step, workspace, ())
    except Stopped:
        assert runner.exchange.failure
        raise runner.exchange.failure from runner.exchange.failure.__cause__


class _Runner:
    """Each method takes the queues whose closing ends a step around it, as `ending`."""

    def __init__(self) -> None:
        self.exchange = Exchange()

    def step(self, step: Step, workspace: Workspace, ending: tuple[Queue, ...]) -> None:
        if step.copies is None:
            return self._loop(step, workspace, ending)
        children = [workspace.child(copy=number) for number in range(step.copies)]
        self._side_by_side([functools.partial(self._loop, step, x, ending) for x in children])
        workspace.children = children

    def _loop(self, step: Step, workspace: Workspace, ending: tuple[Queue, ...]) -> None:
        until = step.until
        ending = (*ending, until) if isinstance(until, Queue) else ending
        parts: list[Callable[[], None]] = [
            functools.partial(self._part, part, step, workspace, ending) for part in step.parts
        ]
        if step.parallel and parts:
            parts = [functools.partial(self._side_by_side, parts)]
        is_endless = step.repeat is None and until is not None
        turns = (
            itertools.count() if is_endless else range(1 if step.repeat is None else step.repeat)
        )
        try:
            for _ in turns if parts else ():
                for part in parts:
                    self.exchange.give_way()
                    if self.exchange.failure:
                        raise Stopped
                    if isinstance(until, str) and _is_true(until, workspace, step):
                        return
                    part()
        except Closed as closed:
            if closed.queue is not until:
                raise

    def _part(
        self, part: Part, step: Step, workspace: Workspace, ending: tuple[Queue, ...]
    ) -> None:
        if isinstance(part, Step):
            return self.step(part, workspace, ending)
        try:
            with attributed_to(step._source if isinstance(part, Graph) else part.source):
                if isinstance(part, Graph):
                    _apply(part, workspace)
                else:
                    self._act(part, workspace, ending)
        except (Closed, Stopped):
            raise
        except Exception as error:
            error.add_note(f"in {part!r}, of the step at {step._source}")
            raise

    def _act(self, action: Action, workspace: Workspace, ending: tuple[Queue, ...]) -> None:
        names, queue = action.names, action.queue
        try:
            if queue is None:
                print(*itertools.starmap(described, workspace._read(names).items()), flush=True)
            elif action.verb == "put":
                values = workspace._read(names)
                self.exchange.put(queue, [values[name] for name in names])
            elif action.verb == "get":
                item = self.exchange.get(queue)
                workspace._write({name: +x for name, x in zip(names, item, strict=True)})
            else:
                self.exchange.close(queue)
        except Closed:
            if queue in ending:
                raise
            raise PlanError(
                "This queue is closed.", hint="To end a step there, give it until=queue."
            ) from None

    def _side_by_side(self, branches: Sequence[Callable[[], None]]) -> None:
        """Run each in a thread with the caller's settings, and with random numbers of its own."""
        keys = [int(generator.current.generator.next_key()) for _ in branches]
        eager, device = context.eager, scope.device
        closings: list[Closed] = []
        ended, done = self.exchange.branch(len(branches)), threading.Semaphore(0)

        def work(branch: Callable[[], None], key: int) -> None:
            context.eager, scope.device = eager, device
            try:
                with generator.keyed(key):
                    if not self.exchange.failure:
                        branch()
            except Closed as closed:
                closings.append(closed)
            except BaseException as error:
                self.exchange.fail(error)
            finally:
                ended()
                done.release()

        threads = [
            threading.Thread(target=work, args=each, name="pullback-plan", daemon=True)
            for each in zip(branches, keys, strict=True)
        ]
        try:
            for thread in threads:
                thread.start()
            for _ in threads:
                done.acquire()  # An interrupted `join` would mark a running thread as ended.
        except BaseException as error:  # Ctrl-C, or a system that has no more threads to give.
            self.exchange.fail(error)
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
        if self.exchange.failure:
            raise Stopped
        if closings:
            raise closings[0]


def _apply(graph: Graph, workspace: Workspace) -> None:
    """Run a graph as one program. If it fails, it has written nothing."""
    program, state = graph._program, ambient_state()
    values = workspace._read(name for name in program.reads if name not in AMBIENT)
    # A plan has as many programs as graphs, which is no cause for a notice of recompilation.
    with context.changed(compilations={}, pending=[]):
        outputs, changes = program.apply(values | state)
        pending.evaluate([x._node for x in (*outputs.values(), *changes.values())], compiled=True)
    for name in state.keys() & changes.keys():
        assign(state[name], changes.pop(name))
    workspace._write(changes | outputs)


def _is_true(name: str, workspace: Workspace, step: Step) -> bool:
    if name not in workspace:
        return False
    if (value := workspace[name]).size != 1:
        raise ShapeError(
            f"`until` needs one value, but {name} has shape {value.shape}.", source=step._source
        )
    return bool(value)
