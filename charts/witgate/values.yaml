image:
  # The repository to which you pushed the archive from `make image`. If you load the archive into the nodes instead,
  # keep the default. No registry can have the default name.
  repository: witgate.invalid/witgate
  # The image's architectures. Replicas run only on such nodes, unless nodeSelector names an architecture.
  architectures: [amd64]
  # The default tag is the chart's appVersion. If you set a digest, the tag is not used.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 2

# The controller's only port. It serves webhooks, probes and metrics over TLS.
port: 8443
service:
  port: 443
# Set this if the control plane cannot reach Pods, as on EKS with an overlay network. Each replica then needs its own
# node with `port` free, and the namespace must admit `privileged` Pods.
hostNetwork: false

webhook:
  # With false, no policy is enforced. Templates keep working, and writes to witgate's own kinds are still checked.
  enabled: true
  # While no replica answers, Fail rejects the requests that a `deny` policy matches, and Ignore admits them.
  # `warn` and `dryrun` policies never reject a request.
  failurePolicy: Fail
  timeoutSeconds: 10
  # No policy is enforced in these namespaces, or in witgate's own namespace. Cluster policies still audit them.
  # Pods in these namespaces and in kube-system may call the webhooks. A Konnectivity agent needs this.
  # A name may start or end with *, as in openshift-*. Anyone who may create namespaces can then choose an exempt name.
  exemptNamespaces: [kube-system, kube-node-lease]

# Policies from the built-in library, for every namespace that is not exempt. See docs/authors/library.md.
recommended:
  enabled: false
  # Each entry becomes the ClusterWasmPolicy recommended-KEY, which runs the module KEY unless `library` names another.
  # `enabled: false` turns one off. The other fields are those of a policy's spec, such as action, parameters and match.
  policies:
    pod-security:
      action: deny
      parameters: {level: restricted}
    deletion-protection:
      action: deny
      # Add UPDATE if you set allowedUsers or allowedGroups. Otherwise anyone can still remove the label.
      match: {operations: [DELETE]}
    pinned-images:
      action: warn
    resource-bounds:
      action: warn
    # no-exec:
    #   parameters: {allowedGroups: [sre]}
  # Only for `helm template`: prints the policies themselves, as files for `witgate test`.
  asPolicies: false

tenants:
  # Lets each namespace's `admin` manage WasmPolicies, WasmTemplates and WasmModules in that namespace.
  aggregateToAdmin: true
  # The only kinds that a tenant's policy can see, as Kind or Kind.group.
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

# The registries that source.oci may pull from, for tenants and for the cluster. By default, none.
# See docs/authors/distribution.md.
registries: []
# - prefix: registry.example.com/policies   # a host, with an optional path
#   authHosts: [auth.example.com]           # the registry's token service, if it is on another host
#   storageHosts: ["*.cdn.example.com"]     # hosts that the registry may redirect to
#   plainHTTP: false
#   ca: PEM of a private CA
#   publicKey: PEM of cosign keys. One of them, or one of identities, must have signed every component
#   identities: [{issuer: https://token.actions.githubusercontent.com, subject: https://github.com/example/*}]

# What keyless signatures are checked against: the text of each trusted_root.json, under a name of your choice. Set one
# with --set-file trustedRoots.NAME=FILE. By default there is none, and no keyless signature counts.
trustedRoots: {}

# The registries whose images policies and templates may look up, as signed-images does, besides those in `registries`.
# No module is pulled from these. See docs/authors/images.md.
imageRegistries: []
# - prefix: registry.example.com            # with authHosts, storageHosts, plainHTTP and ca, as in `registries`

gatekeeper:
  # What witgate does with Gatekeeper's kinds: off, observe, enforce or own. auto means observe while Gatekeeper is
  # installed, and otherwise own. See docs/administrators/migration.md.
  mode: auto
  # The namespace in which Gatekeeper is or was installed. witgate reads Gatekeeper's Config from there.
  namespace: gatekeeper-system
  # More namespaces that may be labelled admission.gatekeeper.sh/ignore. A name may start or end with *.
  ignorableNamespaces: []
  # Constraints check CREATE and UPDATE requests. These two values add DELETE and CONNECT requests.
  enableDeleteOperations: false
  enableConnectOperations: false
  # With false, a ConstraintTemplate's Rego runs even if the template also has CEL.
  cel: true

# namespace-configuration-operator's NamespaceConfig, GroupConfig and UserConfig.
nco:
  # off, observe or own. auto means observe if the operator is or was installed, and otherwise own.
  mode: auto
  # Lets a NamespaceConfig select the namespaces default, kube-* and openshift-*.
  allowSystemNamespaces: false
  # Which of Namespace, PersistentVolume, PersistentVolumeClaim and CustomResourceDefinition may be deleted.
  allowDeletionOf: []
  # The rights of the ServiceAccount witgate-nco. Anyone who may write a config and impersonate that account can use
  # them. The default is the same as the operator's rights.
  rules:
    - {apiGroups: ["*"], resources: ["*"], verbs: ["*"]}

audit:
  # How often audit checks what it cannot watch, and updates auditTimestamp in Constraints. A changed object is checked
  # within seconds. 0s switches audit off.
  interval: 60s
  # The most violations that a Constraint's status lists. Reports list all violations.
  constraintViolationsLimit: 20
  # Writes openreports.io Reports, and installs their CRDs if they are missing.
  reports: true
  # The built-in roles that may read their namespace's Reports: admin, edit or view.
  reportReaders: [admin, edit]

# What audit, data.inventory and existingViolations may read, as the ServiceAccount witgate-reader.
# Tenants' policies never use these rights.
readRules:
  - apiGroups: ["*"]
    resources: ["*"]

# Overrides of the limits that docs/reference/limits.md lists, such as {call-time: 2s, memory: 256Mi}.
limits: {}

# Cluster templates read and write as the ServiceAccount witgate-writer.
writer:
  # Allows ResourceQuotas, LimitRanges, NetworkPolicies, ServiceAccounts, ConfigMaps, Secrets, Roles and RoleBindings.
  defaultRules: true
  # The ClusterRoles that generated RoleBindings may name.
  bindableRoles: [admin, edit, view]
  # More RBAC rules. A ClusterRole labelled witgate.dev/aggregate-to-writer: "true" adds its rules too.
  extraRules: []

certificates:
  # The controller replaces its certificate after two thirds of this time.
  lifetime: 2160h
  # If enabled, cert-manager issues the certificate instead.
  certManager:
    enabled: false
    # An issuer that fills in ca.crt. By default, the chart creates an issuer.
    issuerRef: {}

log:
  format: text
  # A level, or a tracing filter such as info,witgate_reconcile=debug.
  level: info
  # Whether to log a line for each denial, warning, waiver and failure, at any level.
  decisions: true
  # The OTLP/HTTP address of an OpenTelemetry collector for traces, such as http://collector.monitoring:4318.
  otlpEndpoint: ""
  # For an https address, the PEM of a private CA. The public CAs are always trusted.
  otlpCA: ""

# How long a replica keeps answering after SIGTERM, while the Service stops sending requests to it.
shutdownDelaySeconds: 5

resources:
  requests: {cpu: 100m, memory: 256Mi}
  # This is enough for all tenants at the default limits. See docs/administrators/operations.md.
  # A CPU limit would only add latency.
  limits: {memory: 4Gi}
# The size of the volume for compiled modules. The volume is kept when the container restarts.
cacheSize: 2Gi

priorityClassName: system-cluster-critical
podAnnotations: {}
podLabels: {}
nodeSelector: {kubernetes.io/os: linux}
tolerations: []
affinity: {}
# By default, replicas prefer different nodes and zones.
topologySpreadConstraints: []
# OpenShift assigns user IDs to each namespace, so the chart omits the user and group 65532 there.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
extraArgs: []
# Environment variables, by name. A value is a string, or a map such as
# {valueFrom: {secretKeyRef: {name: proxy, key: url}}}.
env: {}
# Whole Secrets or ConfigMaps as variables, such as [{secretRef: {name: proxy}}].
envFrom: []

disruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:
  enabled: false
  maxReplicas: 6
  # The average CPU use per replica at which another replica is added.
  targetCPU: 700m

networkPolicy:
  enabled: false
  # Who may reach the port. If enabled is true, list the API servers and Prometheus. The other replicas are always
  # allowed, and so are the Konnectivity agents in kube-system, which the API servers of GKE and AKS use.
  from: []

monitoring:
  # Labels by which your Prometheus selects ServiceMonitors and rules.
  labels: {}
  # A ServiceMonitor, with the token of the ServiceAccount witgate-metrics. That account may only read metrics.
  serviceMonitor: false
  # A PrometheusRule, with the alerts that docs/administrators/operations.md explains.
  alerts: false
  # A ConfigMap with a dashboard, which Grafana's sidecar loads.
  dashboard: false
