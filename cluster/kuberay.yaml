# For the KubeRay operator: a head with no GPU, and two workers with eight each.
#   kubectl create secret generic oarlock-ray --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f cluster/kuberay.yaml
#   kubectl exec HEAD_POD -- oarlock serve /models/MODEL --gpus 8 --replicas 2 --ray-address auto --host 127.0.0.1
#   kubectl port-forward HEAD_POD 50051
# Name an image that has oarlock[server], and a volume claim that holds the model.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: oarlock
spec:
  headGroupSpec:
    rayStartParams:
      num-gpus: "0"
      include-dashboard: "false"
      node-manager-port: &raylet "6380"
    template:
      spec:
        volumes: &volumes
          - name: models
            persistentVolumeClaim: {claimName: models}
        containers:
          - &container
            name: ray
            image: YOUR_IMAGE
            env:
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: oarlock-ray, key: token}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_worker_niceness, value: "0"}
            volumeMounts:
              - {name: models, mountPath: /models, readOnly: true}
            # KubeRay's own probes ask a dashboard agent with wget, and the image has neither. These ask the raylet,
            # which listens once it has joined the cluster.
            startupProbe:
              tcpSocket: {port: 6380}
              periodSeconds: 2
              failureThreshold: 300
            readinessProbe:
              tcpSocket: {port: 6380}
            livenessProbe:
              tcpSocket: {port: 6380}
              failureThreshold: 6
            resources:
              limits: {cpu: 4, memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpus
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams:
        node-manager-port: *raylet
      template:
        spec:
          volumes: *volumes
          containers:
            - <<: *container
              resources:
                limits: {cpu: 32, memory: 256Gi, nvidia.com/gpu: 8}
---
# NCCL has no authentication, so only the cluster's own pods and the operator may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: oarlock
spec:
  podSelector:
    matchLabels: {ray.io/cluster: oarlock}
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: oarlock}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
