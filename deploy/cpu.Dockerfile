# A Beam worker and a trainer. From the checkout:
#   docker build --platform linux/amd64 -f deploy/cpu.Dockerfile -t IMAGE .
# tfx-bsl has no Linux wheel for ARM, which is what Docker builds for on a Mac unless it is told otherwise.
# Python and Beam must be the launcher's versions; constraints.txt pins Beam's.
ARG PYTHON=3.11
ARG BEAM=2.79.0

FROM apache/beam_python${PYTHON}_sdk:${BEAM} AS beam

FROM python:${PYTHON}-slim
COPY --from=beam /opt/apache/beam /opt/apache/beam
# Otherwise Beam's boot program installs staged packages into an environment of its own.
ENV RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1
COPY . /tmp/liftline
RUN pip install --no-cache-dir --constraint /tmp/liftline/constraints.txt "/tmp/liftline[delta,iceberg,s3]" \
    && rm -rf /tmp/liftline

# A trainer gives `python -m liftline.trainer.task` as the command instead.
ENTRYPOINT ["/opt/apache/beam/boot"]
