# The defaults of the chart 0.1.0, which `helm upgrade --reuse-values` keeps in place of the current ones.
image:
  repository: witgate
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []
replicas: 2
port: 8443
service:
  port: 443
webhook:
  enabled: true
  failurePolicy: Fail
  timeoutSeconds: 10
  exemptNamespaces: [kube-system, kube-node-lease]
tenants:
  aggregateToAdmin: true
  kinds:
    - Pod
    - ReplicationController
    - Deployment.apps
    - ReplicaSet.apps
    - StatefulSet.apps
    - DaemonSet.apps
    - Job.batch
    - CronJob.batch
    - Service
    - Ingress.networking.k8s.io
    - ConfigMap
    - PersistentVolumeClaim
gatekeeper:
  mode: auto
  namespace: gatekeeper-system
  ignorableNamespaces: []
  enableDeleteOperations: false
  enableConnectOperations: false
  cel: true
nco:
  mode: auto
  allowSystemNamespaces: false
  allowDeletionOf: []
  rules:
    - {apiGroups: ["*"], resources: ["*"], verbs: ["*"]}
audit:
  interval: 60s
  constraintViolationsLimit: 20
  reports: true
  reportReaders: [admin, edit]
readRules:
  - apiGroups: ["*"]
    resources: ["*"]
limits: {}
writer:
  defaultRules: true
  bindableRoles: [admin, edit, view]
  extraRules: []
certificates:
  lifetime: 2160h
  certManager:
    enabled: false
    issuerRef: {}
log:
  format: text
  level: info
  otlpEndpoint: ""
shutdownDelaySeconds: 5
resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 2Gi}
cacheSize: 2Gi
priorityClassName: system-cluster-critical
podAnnotations: {}
podLabels: {}
nodeSelector: {kubernetes.io/os: linux}
tolerations: []
affinity: {}
topologySpreadConstraints: []
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
extraArgs: []
env: {}
disruptionBudget:
  enabled: true
  maxUnavailable: 1
autoscaling:
  enabled: false
  maxReplicas: 6
  targetCPU: 700m
networkPolicy:
  enabled: false
  from: []
monitoring:
  labels: {}
  serviceMonitor: false
  alerts: false
  dashboard: false
