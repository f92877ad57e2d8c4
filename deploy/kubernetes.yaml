# One graphferry server with a GPU. It needs the project's image in your registry in place of `graphferry`, and a key:
#   kubectl create secret generic graphferry-keys --from-literal=GRAPHFERRY_API_KEY=$(openssl rand -hex 32)
# Without a GPU, use the image's `cpu` target, and remove the three lines that are marked.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: graphferry
spec:
  replicas: 1 # one server owns a store
  strategy: { type: Recreate }
  selector:
    matchLabels: { app.kubernetes.io/name: graphferry }
  template:
    metadata:
      labels: { app.kubernetes.io/name: graphferry }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # or the Service below would set GRAPHFERRY_PORT
      terminationGracePeriodSeconds: 40
      tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }] # for the GPU
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: graphferry
          image: graphferry
          env:
            - { name: GRAPHFERRY_DEVICE, value: cuda } # for the GPU: without a working one, the server does not start
            - name: GRAPHFERRY_API_KEY
              valueFrom:
                secretKeyRef: { name: graphferry-keys, key: GRAPHFERRY_API_KEY }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          resources:
            limits:
              cpu: "4"
              memory: 16Gi
              nvidia.com/gpu: "1" # for the GPU
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: store, mountPath: /data }
      volumes:
        - name: store
          persistentVolumeClaim: { claimName: graphferry-store }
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
  selector: { app.kubernetes.io/name: graphferry }
  ports:
    - { name: http, port: 8000, targetPort: http }
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
