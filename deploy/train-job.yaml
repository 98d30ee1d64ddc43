# Two workers with a GPU each train one model: kubectl apply -f deploy/train-job.yaml
# Set the image, the volume claim and the two folders. For more workers, raise `completions` and `parallelism`, and add
# their addresses to TF_CONFIG.
apiVersion: v1
kind: Service
metadata:
  name: liftline-train
spec:
  clusterIP: None  # gives each pod a name: liftline-train-INDEX.liftline-train
  publishNotReadyAddresses: true
  selector:
    app: liftline-train
  ports:
    - port: 2222
---
# TensorFlow's port has no authentication, so only the job's own pods may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: liftline-train
spec:
  podSelector:
    matchLabels:
      app: liftline-train
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app: liftline-train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: liftline-train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 12  # one lost worker ends the others too, and all resume from the chief's checkpoint
  podFailurePolicy:
    rules:
      - action: FailJob  # a mistake in the options or the data, which no retry mends
        onExitCodes:
          operator: In
          values: [2]
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
  template:
    metadata:
      labels:
        app: liftline-train
    spec:
      subdomain: liftline-train
      restartPolicy: Never
      containers:
        - name: trainer
          image: registry.example.com/liftline-gpu:0.1.0  # built from deploy/gpu.Dockerfile
          command: [python, -m, liftline.trainer.task]
          args: [/runs/email/prepared, /runs/email-trained]
          env:
            - name: LIFTLINE_GPUS  # fail, and do not train on the CPU, if TensorFlow finds fewer
              value: "1"
            - name: INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: TF_CONFIG
              value: >-
                {"cluster": {"worker": ["liftline-train-0.liftline-train:2222", "liftline-train-1.liftline-train:2222"]},
                "task": {"type": "worker", "index": $(INDEX)}}
          ports:
            - containerPort: 2222
          resources:
            requests:
              cpu: "4"
              memory: 16Gi
            limits:
              nvidia.com/gpu: "1"
          volumeMounts:
            - name: runs
              mountPath: /runs
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: liftline-runs  # ReadWriteMany
