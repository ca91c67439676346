# One server a pod, each with its own Ray on loopback, behind a Service. It needs no operator.
#   kubectl create secret generic oarlock-keys --from-literal=api="$(openssl rand -hex 32)" \
#     --from-literal=metrics="$(openssl rand -hex 32)"
#   kubectl apply -f cluster/deployment.yaml
# Name an image built from the Dockerfile, a model, and a volume claim that every pod can write its cache to.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: oarlock
spec:
  replicas: 2
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # So that an update needs no spare GPU.
  selector:
    matchLabels: {app: oarlock}
  template:
    metadata:
      labels: {app: oarlock}
    spec:
      enableServiceLinks: false  # They would set OARLOCK_PORT.
      automountServiceAccountToken: false
      shareProcessNamespace: true  # The pod's first process then reaps what a killed rank leaves.
      terminationGracePeriodSeconds: 140  # The sleep, the drain, and time to stop.
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: oarlock-cache}
        - name: keys
          secret: {secretName: oarlock-keys}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
      containers:
        - name: oarlock
          image: YOUR_IMAGE
          args:
            - serve
            - YOUR_MODEL
            - --gpus=1
            - --host=0.0.0.0
            - --port=50051
            - --openai-port=8000
            - --metrics-port=9090
            - --api-key-file=/keys/api
            - --metrics-key-file=/keys/metrics
            - --drain-seconds=120
            - --log-format=json
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9090}
          volumeMounts:
            - {name: cache, mountPath: /home/oarlock/.cache}
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
          resources:
            requests: {cpu: 4, memory: 32Gi}
            limits: {nvidia.com/gpu: 1}
          startupProbe:  # An hour to download the model. The port opens after that.
            grpc: {port: 50051, service: liveness}
            periodSeconds: 2
            failureThreshold: 1800
          livenessProbe:  # Only that the driver answers. It rebuilds replicas itself, and exits if it cannot.
            grpc: {port: 50051, service: liveness}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            grpc: {port: 50051}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop:  # SIGTERM refuses new calls, so it waits until the Service sends no more.
              exec: {command: [sleep, "10"]}
---
apiVersion: v1
kind: Service
metadata:
  name: oarlock
spec:
  selector: {app: oarlock}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: http, port: 8000, targetPort: http}
    - {name: metrics, port: 9090, targetPort: metrics}
