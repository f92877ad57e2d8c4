# graphferry on a RayCluster that scales from one GPU node to eight. It needs the KubeRay operator, the image from
# deploy/Dockerfile in your registry in place of `graphferry-ray`, and two secrets:
#   kubectl create secret generic graphferry-ray --from-literal=RAY_AUTH_TOKEN=$(openssl rand -hex 32)
#   kubectl create secret generic graphferry-keys --from-literal=GRAPHFERRY_API_KEY=$(openssl rand -hex 32)
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: graphferry
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 60 # counted from when the front lets a node go, after its --ray-idle
    env: &token # not envFrom, which KubeRay does not copy to a worker's wait-gcs-ready container
      - name: RAY_AUTH_TOKEN
        valueFrom:
          secretKeyRef: { name: graphferry-ray, key: RAY_AUTH_TOKEN }
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # no model runs on the head
    template:
      metadata:
        labels: { app.kubernetes.io/part-of: graphferry }
      spec:
        securityContext: &pod-security
          runAsNonRoot: true
          fsGroup: 10001
          seccompProfile: { type: RuntimeDefault }
        containers:
          - name: ray
            image: graphferry-ray
            env: *token
            ports:
              - { name: gcs-server, containerPort: 6379 }
            resources:
              limits: { cpu: "2", memory: 4Gi }
            securityContext: &container-security
              allowPrivilegeEscalation: false
              capabilities: { drop: [ALL] }
  workerGroupSpecs:
    - groupName: gpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: {}
      template:
        metadata:
          labels: { app.kubernetes.io/part-of: graphferry }
        spec:
          automountServiceAccountToken: false
          securityContext: *pod-security
          containers:
            - name: ray
              image: graphferry-ray
              env: *token
              resources:
                limits: { cpu: "4", memory: 16Gi, nvidia.com/gpu: "1" }
              securityContext: *container-security
              volumeMounts:
                - { name: cache, mountPath: /data }
          volumes:
            - name: cache
              emptyDir: {}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: graphferry
spec:
  replicas: 1 # one server owns a store, and a cluster
  strategy: { type: Recreate }
  selector:
    matchLabels: { app.kubernetes.io/name: graphferry-front }
  template:
    metadata:
      labels: { app.kubernetes.io/name: graphferry-front, app.kubernetes.io/part-of: graphferry }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # or the Service below would set GRAPHFERRY_PORT
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: front
          image: graphferry-ray
          args: [front, --device, cuda]
          envFrom:
            - secretRef: { name: graphferry-ray }
            - secretRef: { name: graphferry-keys }
          env:
            - { name: GRAPHFERRY_RAY, value: "graphferry-head-svc:6379" }
            - { name: RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES, value: "536870912" }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            initialDelaySeconds: 30
          resources:
            limits: { cpu: "8", memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: store, mountPath: /data }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: store
          persistentVolumeClaim: { claimName: graphferry-store }
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: graphferry-store
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 100Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: graphferry
spec:
  selector: { app.kubernetes.io/name: graphferry-front }
  ports:
    - { name: http, port: 8000, targetPort: http }
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
---
# Whoever reaches Ray with its token can run anything on every node, so only these pods reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: graphferry
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/part-of: graphferry }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/part-of: graphferry }
    - ports:
        - { port: http }
        - { port: grpc }
