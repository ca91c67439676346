"""Bounds on a call, beside the two that core.requests takes from the sampler. docs/api.md lists them for users."""

MAX_MESSAGE_BYTES = 32 << 20
MAX_PROMPT_CHARACTERS = 8 << 20
MAX_MESSAGES = 8192
MAX_JSON_COMMAS = 1 << 21  # In an HTTP body, within its strings too, as is the next.
MAX_JSON_CONTAINERS = 1 << 19  # Opening brackets and colons.
MAX_DETOKENIZED = 1 << 20
MAX_TOOLS = 4096
MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_CONSTRAINT_CHARACTERS = 1 << 18
MAX_GRAMMAR_CHARACTERS = 1 << 20  # Of what is made from tools or a structural tag.
MAX_OPEN_CALLS = 8192
MAX_ID_CHARACTERS = 256  # Of a request id or a cache salt.
MAX_ADAPTERS = 256
MAX_ADAPTER_NAME_CHARACTERS = 256
MAX_ADAPTER_BYTES = 4 << 30

# Of request bodies.
UPLOAD_SECONDS, KEYLESS_UPLOAD_SECONDS = 60.0, 5.0
MAX_UPLOADS = 8  # That one client sends at once.
UNCOUNTED_BODY_BYTES = 1 << 20  # The queue's limit bounds so much of each.
MAX_HELD_BYTES = 1 << 30  # The rest, over all open calls. One client may have a quarter.
MAX_FIELDS = 1 << 17  # In a gRPC request, at any depth. A packed list of numbers is one.
MAX_PACKED_BYTES = 8 << 20

# In entries: a token is one, and so is each likeliest token listed beside it.
MAX_REPLY_ENTRIES = 1 << 21
MAX_UNREAD_ENTRIES = 1 << 15  # For each choice of a stream.

# Both ends are allowed. Within these, logits stay finite in float32.
BIAS_RANGE = (-100.0, 100.0)
SAMPLING_RANGES = {
    "temperature": (0.0, 1000.0),
    "top_k": (0, 2**31 - 1),
    "top_p": (1e-30, 1.0),
    "min_p": (0.0, 1.0),
    "repetition_penalty": (0.001, 1000.0),
    "presence_penalty": BIAS_RANGE,
    "frequency_penalty": BIAS_RANGE,
}

PRIORITY_RANGE = (-100, 100)
API_KEY_PATTERN = "[!-~]{1,1024}"  # What a header can carry.

MESSAGE_SIZE_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
]
