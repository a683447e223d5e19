# From the root of a checkout: docker build -f configs/keeper/Dockerfile -t raypower-keeper .
FROM python:3.12-slim
COPY pyproject.toml README.md configs/keeper/requirements.txt /source/
COPY raypower /source/raypower
RUN pip install --no-cache-dir --no-deps /source --requirement /source/requirements.txt
# NVIDIA's container runtime then mounts NVML.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=utility
ENTRYPOINT ["raypower", "keeper"]
