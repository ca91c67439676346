"""The APIs that generate. Each is an Exchange, and knows nothing of connections, so a batch file can use it too."""

from oarlock.frontends.http.apis.chat import ChatCompletion
from oarlock.frontends.http.apis.completions import TextCompletion
from oarlock.frontends.http.apis.exchange import Exchange
from oarlock.frontends.http.apis.messages import Message
from oarlock.frontends.http.apis.responses import Response

EXCHANGES: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/v1/responses": Response,
    "/v1/messages": Message,
}
