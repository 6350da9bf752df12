image:
  # Where you pushed the archive that `make image` writes. The default is the name that it has when it is loaded into a
  # node, and no registry can have that name.
  repository: witgate.invalid/witgate
  # What the image holds. Replicas run only on such nodes, unless nodeSelector names an architecture.
  architectures: [amd64]
  # By default, the chart's appVersion. A digest wins over a tag.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 2

# The controller's one port: webhooks, probes and metrics, all over TLS.
port: 8443
service:
  port: 443
# Listens on the node's address, for a control plane that cannot reach Pods, as on EKS with an overlay network. Each
# replica then needs a node of its own with `port` free, and the namespace must admit `privileged` Pods.
hostNetwork: false

webhook:
  # With false, no policy is enforced. Templates, and the checks on witgate's own kinds, carry on.
  enabled: true
  # What happens to a request that a `deny` policy matches while no replica answers. `warn` and `dryrun` always let it in.
  failurePolicy: Fail
  timeoutSeconds: 10
  # No policy is enforced in these namespaces, nor in witgate's own. The cluster's policies still audit them.
  # Their Pods may call the webhooks, as the agent of a control plane's tunnel does. So may kube-system's.
  # A name may start or end with *, as in openshift-*. Whoever may create namespaces can then choose an exempt name.
  exemptNamespaces: [kube-system, kube-node-lease]

tenants:
  # Lets each namespace's `admin` manage WasmPolicies, WasmTemplates and WasmModules there.
  aggregateToAdmin: true
  # All that a tenant's policy may see, as Kind or Kind.group.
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

# Where source.oci may pull from, for tenants and the cluster alike. By default nowhere. See docs/authors/distribution.md.
registries: []
# - prefix: registry.example.com/policies   # a host, or a path in one
#   authHosts: [auth.example.com]           # its token service, if that is elsewhere
#   storageHosts: ["*.cdn.example.com"]     # where it may redirect to
#   plainHTTP: false
#   ca: PEM of a private authority
#   publicKey: PEM of cosign keys, one of which must have signed whatever is pulled

gatekeeper:
  # What to do with Gatekeeper's kinds: off, observe, enforce or own. auto is own, or observe where Gatekeeper is installed.
  mode: auto
  # Where Gatekeeper is or was installed, and so where its Config is.
  namespace: gatekeeper-system
  # More namespaces that may be labelled admission.gatekeeper.sh/ignore. A name may start or end with *.
  ignorableNamespaces: []
  # Constraints judge CREATE and UPDATE, and with these DELETE and CONNECT too.
  enableDeleteOperations: false
  enableConnectOperations: false
  # With false, a ConstraintTemplate's Rego runs even where it also has CEL.
  cel: true

# namespace-configuration-operator's NamespaceConfig, GroupConfig and UserConfig.
nco:
  # off, observe or own. auto is own, or observe where the operator is or was installed.
  mode: auto
  # Lets a NamespaceConfig select default, kube-* and openshift-*.
  allowSystemNamespaces: false
  # Which of Namespace, PersistentVolume, PersistentVolumeClaim and CustomResourceDefinition may be deleted.
  allowDeletionOf: []
  # The rights of the ServiceAccount witgate-nco, which whoever may write a config can use. As the operator's, by default.
  rules:
    - {apiGroups: ["*"], resources: ["*"], verbs: ["*"]}

audit:
  # How often audit checks what it cannot watch, and stamps Constraints. Changed objects do not wait for it. 0s is off.
  interval: 60s
  # The most violations that a Constraint's status lists. Reports hold all.
  constraintViolationsLimit: 20
  # Writes openreports.io Reports, and installs their CRDs where they are absent.
  reports: true
  # The built-in roles whose holders may read their namespace's Reports: admin, edit or view.
  reportReaders: [admin, edit]

# What audit and data.inventory may read, as the ServiceAccount witgate-reader. No tenant's policy reads with these rights.
readRules:
  - apiGroups: ["*"]
    resources: ["*"]

# Overrides of the limits that docs/reference/limits.md lists, such as {call-time: 2s, memory: 256Mi}.
limits: {}

# Cluster templates read and write as the ServiceAccount witgate-writer.
writer:
  # Quotas, limit ranges, network policies, ServiceAccounts, ConfigMaps, Secrets, Roles and RoleBindings.
  defaultRules: true
  # The ClusterRoles that those RoleBindings may name.
  bindableRoles: [admin, edit, view]
  # More RBAC rules. A ClusterRole labelled witgate.dev/aggregate-to-writer: "true" adds its rules too.
  extraRules: []

certificates:
  # The controller replaces its certificate after two thirds of this.
  lifetime: 2160h
  # Has cert-manager issue the certificate instead.
  certManager:
    enabled: false
    # An issuer that fills in ca.crt. By default, the chart makes one.
    issuerRef: {}

log:
  format: text
  # A level, or a tracing filter such as info,witgate_reconcile=debug.
  level: info
  # An OpenTelemetry collector's OTLP/HTTP address for spans, such as http://collector.monitoring:4318.
  otlpEndpoint: ""
  # For an https address, the PEM of a private authority. The public ones are always trusted.
  otlpCA: ""

# How long a replica that was told to stop keeps answering, while the Service stops sending to it.
shutdownDelaySeconds: 5

resources:
  requests: {cpu: 100m, memory: 256Mi}
  # Room for all tenants at the default limits at once; see docs/administrators/operations.md. A CPU limit would only add latency.
  limits: {memory: 4Gi}
# Compiled modules, kept across a container's restarts.
cacheSize: 2Gi

priorityClassName: system-cluster-critical
podAnnotations: {}
podLabels: {}
nodeSelector: {kubernetes.io/os: linux}
tolerations: []
affinity: {}
# By default, replicas prefer different nodes and zones.
topologySpreadConstraints: []
# On OpenShift, which assigns each namespace its own, the user and group 65532 are left out.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
extraArgs: []
# Environment variables, by name. A value is a string, or such as {valueFrom: {secretKeyRef: {name: proxy, key: url}}}.
env: {}
# Whole Secrets or ConfigMaps as variables, such as [{secretRef: {name: proxy}}].
envFrom: []

disruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:
  enabled: false
  maxReplicas: 6
  # Average CPU use per replica at which another is added.
  targetCPU: 700m

networkPolicy:
  enabled: false
  # Who may reach the port: the API servers, and Prometheus. Required when enabled. The other replicas always may, and
  # so may the Konnectivity agents in kube-system, through which GKE's and AKS's API servers call.
  from: []

monitoring:
  # Labels by which your Prometheus selects ServiceMonitors and rules.
  labels: {}
  # A ServiceMonitor, with the token of a ServiceAccount witgate-metrics that may only read metrics.
  serviceMonitor: false
  # A PrometheusRule, with the alerts that docs/administrators/operations.md explains.
  alerts: false
  # A ConfigMap that Grafana's dashboard sidecar picks up.
  dashboard: false
