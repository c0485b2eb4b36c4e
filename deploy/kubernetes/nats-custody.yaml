# Needs the Secret nats-custody, with the key nats-password, and your own image name below.
apiVersion: v1
kind: ConfigMap
metadata:
  name: nats-custody
data:
  nats-sink.toml: |
    [nats]
    url = "nats://nats:4222"
    stream = "MISSION"
    consumer = "custody"
    user = "custody"
    password_file = "nats-password"

    [sink]
    type = "file"
    directory = "/var/lib/nats-custody-data/store"
    compression = "zstd"

    [ledger]
    state_directory = "/var/lib/nats-custody"
    checkpoint_subject = "custody.checkpoints"

    [dead_letter]
    subject = "custody.rejects"

    [metrics]
    listen = "0.0.0.0:9108"

    [logging]
    format = "json"
---
apiVersion: v1
kind: Service
metadata:
  name: nats-custody
  labels: { app.kubernetes.io/name: nats-custody }
spec:
  clusterIP: None
  # A daemon that is not ready is the one whose metrics matter.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: nats-custody }
  ports:
    - { name: metrics, port: 9108, targetPort: metrics }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: nats-custody
spec:
  serviceName: nats-custody
  # More replicas would split one consumer's messages over several file stores.
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/name: nats-custody }
  template:
    metadata:
      labels: { app.kubernetes.io/name: nats-custody }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise each start would make the key and every segment writable by the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: custody
          image: nats-custody:local
          args: [run, /etc/nats-custody/nats-sink.toml]
          ports:
            - { name: metrics, containerPort: 9108 }
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 2
            failureThreshold: 30
          # /healthz stays 200 through an outage of the store or of NATS, which a restart would not cure.
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 15
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/nats-custody, readOnly: true }
            - { name: state, mountPath: /var/lib/nats-custody }
            - { name: data, mountPath: /var/lib/nats-custody-data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: config
          projected:
            sources:
              - configMap: { name: nats-custody }
              - secret: { name: nats-custody }
        - name: tmp
          emptyDir: {}
  # Two volumes, so that restoring the store does not roll back the checkpoint that would reveal it.
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 1Gi } }
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 100Gi } }
