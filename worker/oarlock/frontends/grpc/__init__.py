"""oarlock.v1.Generation, and what every gRPC service shares."""
