"""The HTTP ports. routes.py lists what --openai-port serves, and apis/ translates each API that generates."""
