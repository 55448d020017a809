# One server on one AMD GPU. docs/deploy.md has the steps. It has not been applied to a cluster.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vllm-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 1
  strategy:
    type: Recreate  # a new pod would wait for the old one's GPU and volume
  selector:
    matchLabels:
      app: vllm
  template:
    metadata:
      labels:
        app: vllm
    spec:
      # Or the service below would set VLLM_PORT=tcp://... and the like in the pod.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45  # more than --shutdown-timeout
      containers:
        - name: vllm
          image: registry.example.com/vllm_rocm:latest
          command: [vllm, serve]
          args:
            - Qwen/Qwen3-8B
            - --port=8000
            - --tensor-parallel-size=1  # as many as amd.com/gpu
            - --shutdown-timeout=30
            - --reasoning-parser=qwen3
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: vllm, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: vllm, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits:
              amd.com/gpu: 1
          # The port opens when the model is ready. An hour leaves time for the download.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: cache, mountPath: /root/.cache}  # weights, and checked kernels
            - {name: shm, mountPath: /dev/shm}  # RCCL needs more than the default 64 MiB
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: vllm-cache}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector:
    app: vllm
  ports:
    - {name: http, port: 8000, targetPort: http}
