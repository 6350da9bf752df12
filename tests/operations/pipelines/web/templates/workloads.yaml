apiVersion: apps/v1
kind: StatefulSet
metadata: {name: store}
spec:
  serviceName: store
  selector: {matchLabels: {app: store}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1024Mi}}}
  template:
    metadata: {labels: {app: store}}
    spec:
      priorityClassName: high
      containers: [{{ include "web.container" . | fromYaml | toJson }}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent}
spec:
  selector: {matchLabels: {app: agent}}
  template:
    metadata: {labels: {app: agent}}
    spec:
      hostNetwork: true
      containers: [{name: app, image: {{ .Values.image | quote }}, ports: [{containerPort: 9100}]}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: migrate}
spec:
  template:
    metadata: {labels: {app: migrate}}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers: [{{ include "web.container" . | fromYaml | toJson }}]
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: nightly}
spec:
  schedule: 0 3 * * *
  suspend: true
  jobTemplate:
    spec:
      template:
        metadata: {labels: {app: nightly}}
        spec:
          restartPolicy: OnFailure
          containers: [{{ include "web.container" . | fromYaml | toJson }}]
---
apiVersion: v1
kind: Pod
metadata:
  name: single
  labels: {app: single}
spec:
  tolerations: [{operator: Exists}]
  containers:
    - {{- include "web.container" . | nindent 6 }}
      envFrom: [{configMapRef: {name: {{ .Values.settings }} }}]
      resources:
        limits: {cpu: 2000m, memory: "1e9", hugepages-2Mi: 0.5Gi, ephemeral-storage: 1000Ki}
        requests: {cpu: 0.0001, memory: 0.5Ki, ephemeral-storage: "0.0"}
