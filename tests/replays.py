"""Any answer's events, played through a dialect's writer to its real client, with no server and no model."""

import json

from hypothesis import strategies as st

from potluck.errors import UsageError
from potluck.server.api_error import ApiError
from potluck.server.bodies import parse_body
from potluck.server.dialects.dialect import Start
from potluck.server.dialects.events import Call, Content, End, Event, Reasoning, join_events

URL = "http://127.0.0.1:1"  # never reached: the transport answers
FAILURE = ApiError(503, "the pool has no members.")
_TEXT = st.text('a \n"é\u2028', min_size=1, max_size=4)
_CALL = st.builds(Call, st.just(""), st.just("add"), st.builds(lambda a: json.dumps({"a": a}), _TEXT))
_PART = st.builds(Content, _TEXT) | st.builds(Reasoning, _TEXT) | _CALL


def ended(reason="stop", stop_string=None, new_tokens=5):
    return Event(0, end=End(reason, stop_string, 30, 20, [0] * new_tokens, 2, 0.5, 0.25))


@st.composite
def answers(draw):
    """A stream's events. None is a long silence."""
    events, calls = [], 0
    for parts in draw(st.lists(st.lists(_PART, max_size=3), max_size=5)):
        for index, part in enumerate(parts):
            if isinstance(part, Call):
                calls += 1
                parts[index] = Call(str(calls), part.name, part.arguments)
        events.append(Event(0, parts) if parts else None)
    return [*events, ended("tool_calls" if calls else "stop")]


def joined(events):
    return join_events([event for event in events if event])


def query_of(kind, body):
    return parse_body(bytearray(json.dumps(body).encode()), kind).query()


def statuses_when_damaged(kind, body):
    """What comes of the body when each of its values in turn is of a wrong kind. Only a refusal is caught."""
    statuses = set()
    for damaged in _damaged(body):
        try:
            parsed = parse_body(bytearray(json.dumps(damaged).encode()), kind)
            parsed.query(), parsed.writer(Start("tiny", [30]))
            statuses.add(200)
        except ApiError as error:
            statuses.add(error.status)
        except UsageError:
            statuses.add(400)
    return statuses


def _damaged(value):
    yield from (None, -1, "", [], {}, [[]], {"type": []}, {"type": None})
    if isinstance(value, dict):
        yield from (value | {key: one} for key in value for one in _damaged(value[key]))
    elif isinstance(value, list):
        yield from ([*value[:at], one, *value[at + 1 :]] for at in range(len(value)) for one in _damaged(value[at]))


class Replay:
    """Its `transport` answers each request with `events`, among which may be an error. `http` is the client's httpx."""

    def __init__(self, http, kind):
        self.events, self.transport = [], http.MockTransport(self._answer)
        self._http, self._kind = http, kind

    def _answer(self, request):
        body = parse_body(bytearray(request.content), self._kind)
        self.query, writer = body.query(), body.writer(Start("tiny", [30]))
        if not self.query.stream:
            return self._http.Response(200, json=writer.whole([joined(self.events)]))
        return self._http.Response(200, text="".join(self._lines(writer)), headers={"content-type": writer.media_type})

    def _lines(self, writer):
        yield from writer.opening()
        for event in self.events:
            if isinstance(event, ApiError):
                yield from writer.failure(event)
                return
            yield from writer.write(event) if event else [writer.keep_alive()]
        yield from writer.closing()
