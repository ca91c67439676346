# This image has not been built or run. docs/operations.md has the commands.
# CUDA's libraries come in torch's wheels and kernels are compiled by NVRTC, so it needs no CUDA base image.
FROM python:3.12-slim

RUN --mount=type=bind,target=/source pip install --no-cache-dir '/source[openai]'

RUN useradd --create-home --uid 1000 oarlock && install -d -o oarlock /home/oarlock/.cache
USER oarlock
WORKDIR /home/oarlock

# A published port cannot reach loopback. So the server starts only with a key, client certificates or --insecure.
ENV OARLOCK_HOST=0.0.0.0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
# The second is for --openai-port 8000.
EXPOSE 50051 8000
ENTRYPOINT ["oarlock"]
CMD ["serve"]
