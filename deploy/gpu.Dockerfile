# A Beam worker and a trainer, for NVIDIA GPUs. From the checkout:
#   docker build --platform linux/amd64 -f deploy/gpu.Dockerfile -t IMAGE .
# tfx-bsl has no Linux wheel for ARM, which is what Docker builds for on a Mac unless it is told otherwise.
# Python and Beam must be the launcher's versions; constraints.txt pins Beam's.
ARG PYTHON=3.11
ARG BEAM=2.79.0

FROM apache/beam_python${PYTHON}_sdk:${BEAM} AS beam

FROM python:${PYTHON}-slim
ARG PYTHON
COPY --from=beam /opt/apache/beam /opt/apache/beam
# Otherwise Beam's boot program installs staged packages into an environment of its own.
ENV RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1
# pip brings CUDA. The driver is the host's: Google's machines mount it in /usr/local/nvidia, and NVIDIA's runtime
# adds it for these variables. With growth, the processes of one machine can share a GPU's memory.
# TensorFlow 2.21 does not search cuSOLVER's folder by itself.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/lib/python${PYTHON}/site-packages/nvidia/cusolver/lib \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TF_FORCE_GPU_ALLOW_GROWTH=true
COPY . /tmp/liftline
RUN pip install --no-cache-dir --constraint /tmp/liftline/constraints.txt "/tmp/liftline[delta,gpu,iceberg,s3]" \
    && rm -rf /tmp/liftline

# A trainer gives `python -m liftline.trainer.task` as the command instead.
ENTRYPOINT ["/opt/apache/beam/boot"]
