# Objects that the API server changes before or after its mutating webhooks. Each has a name of its own.
apiVersion: v1
kind: Pod
metadata:
  name: apparmor
  annotations:
    container.apparmor.security.beta.kubernetes.io/first: localhost/strict
    container.apparmor.security.beta.kubernetes.io/same: runtime/default
    container.apparmor.security.beta.kubernetes.io/free: unconfined
spec:
  securityContext: {appArmorProfile: {type: RuntimeDefault}}
  initContainers: [{name: first, image: "a:1"}]
  containers: [{name: same, image: "a:1"}, {name: free, image: "a:1"}, {name: other, image: "a:1"}]
---
apiVersion: v1
kind: Pod
metadata:
  name: annotated
  annotations:
    container.apparmor.security.beta.kubernetes.io/main: runtime/default
    seccomp.security.alpha.kubernetes.io/pod: runtime/default
spec:
  containers:
  - {name: main, image: "a:1"}
  - {name: typed, image: "a:1", securityContext: {appArmorProfile: {type: Unconfined}}}
---
apiVersion: v1
kind: Pod
metadata: {name: spread, labels: {app: web, tier: front}}
spec:
  schedulingGates: [{name: example.com/wait}]
  affinity:
    podAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
      - {topologyKey: zone, labelSelector: {}, matchLabelKeys: [app, absent], mismatchLabelKeys: [tier]}
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
      - {weight: 1, podAffinityTerm: {topologyKey: zone, labelSelector: {matchLabels: {a: b}}, matchLabelKeys: [app]}}
  topologySpreadConstraints:
  - {maxSkew: 1, topologyKey: zone, whenUnsatisfiable: DoNotSchedule, labelSelector: {}, matchLabelKeys: [app]}
  containers: [{name: main, image: "a@sha256:0000000000000000000000000000000000000000000000000000000000000000"}]
status: {phase: Running, podIP: 127.0.0.9}
---
apiVersion: v1
kind: Pod
metadata: {name: guaranteed}
spec:
  serviceAccount: builder
  runtimeClassName: sandboxed
  priorityClassName: system-cluster-critical
  tolerations: [{key: own, operator: Exists}]
  containers: [{name: main, image: Upper/case, resources: {limits: {cpu: 1, memory: 1024Mi}}}]
---
apiVersion: v1
kind: Pod
metadata: {name: shared}
spec:
  resources: {limits: {cpu: 4, memory: 1Gi}}
  initContainers:
  - {name: side, image: a, restartPolicy: Always, resources: {requests: {cpu: 250m}}}
  - {name: first, image: a, resources: {limits: {cpu: 2}}}
  containers: [{name: main, image: a}, {name: second, image: a, resources: {requests: {cpu: 0.1}}}]
---
apiVersion: v1
kind: Pod
metadata: {name: volumes}
spec:
  hostNetwork: true
  serviceAccountName: builder
  serviceAccount: other
  containers:
  - name: main
    image: localhost:5000/a
    args: [""]
    ports: [{containerPort: 80}]
    env: [{name: EMPTY, value: ""}]
    livenessProbe: {httpGet: {port: 80, httpHeaders: [{name: a, value: ""}]}}
    volumeMounts: [{name: plain, mountPath: /a, readOnly: false}]
    securityContext: {capabilities: {add: []}, privileged: false, procMount: Default}
  volumes:
  - {name: plain}
  - {name: host, hostPath: {path: /a, type: ""}}
  - {name: disk, iscsi: {targetPortal: a, iqn: iqn.2001-04.com.example:a, lun: 0}}
  - {name: ceph, rbd: {monitors: [a], image: a}}
  - {name: azure, azureDisk: {diskName: a, diskURI: "https://a.example/a.vhd"}}
  - {name: scale, scaleIO: {gateway: a, system: a, volumeName: a, secretRef: {name: a}}}
  - {name: driver, csi: {driver: example.com, readOnly: false}}
  - {name: kube-api-access-own, emptyDir: {sizeLimit: 0.5Gi}}
---
apiVersion: v1
kind: PodTemplate
metadata: {name: stencil}
template: {spec: {containers: [{name: main, image: a}]}}
---
apiVersion: v1
kind: ReplicationController
metadata: {name: replicated}
spec:
  template:
    metadata:
      labels: {app: web}
      annotations: {container.apparmor.security.beta.kubernetes.io/main: runtime/default}
    spec: {containers: [{name: main, image: a, resources: {limits: {cpu: 1}}}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: deployed, creationTimestamp: null}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata:
      creationTimestamp: null
      labels: {app: web}
      annotations: {container.apparmor.security.beta.kubernetes.io/main: runtime/default}
    spec: {hostNetwork: true, containers: [{name: main, image: a, ports: [{containerPort: 80}]}]}
status: {replicas: 3}
---
apiVersion: apps/v1
kind: ReplicaSet
metadata: {name: set}
spec:
  selector: {matchLabels: {app: web}}
  template: {metadata: {labels: {app: web}}, spec: {containers: [{name: main, image: a}]}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: daemon}
spec:
  selector: {matchLabels: {app: web}}
  template: {metadata: {labels: {app: web}}, spec: {containers: [{name: main, image: a}]}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: stateful}
spec:
  selector: {matchLabels: {app: web}}
  template: {metadata: {labels: {app: web}}, spec: {containers: [{name: main, image: a}]}}
  volumeClaimTemplates:
  - {metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: once}
spec:
  podFailurePolicy: {rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]}
  template: {spec: {restartPolicy: Never, containers: [{name: main, image: a}]}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: labelled}
spec:
  template: {metadata: {labels: {app: web}}, spec: {restartPolicy: Never, containers: [{name: main, image: a}]}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: nightly}
spec:
  schedule: "@daily"
  jobTemplate: {spec: {template: {spec: {restartPolicy: Never, containers: [{name: main, image: a}]}}}}
---
apiVersion: v1
kind: Service
metadata: {name: headless}
spec:
  clusterIP: None
  selector: {app: web}
  sessionAffinityConfig: {clientIP: {timeoutSeconds: 5}}
  ports: [{port: 80}]
---
apiVersion: v1
kind: Service
metadata: {name: balanced}
spec: {type: LoadBalancer, clusterIP: 127.96.7.7, ports: [{port: 80, nodePort: 30080}]}
---
apiVersion: v1
kind: Service
metadata: {name: outside}
spec: {type: ExternalName, externalName: example.com}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: copy, finalizers: [example.com/keep]}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Gi}}
  dataSource: {kind: PersistentVolumeClaim, name: original}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: disk}
spec: {accessModes: [ReadWriteOnce], capacity: {storage: 1024Mi}, hostPath: {path: /a}}
---
apiVersion: v1
kind: Namespace
metadata: {name: fresh, labels: {kubernetes.io/metadata.name: forged}}
---
apiVersion: v1
kind: Secret
metadata: {name: plain}
stringData: {word: a}
---
apiVersion: v1
kind: ConfigMap
metadata: {generateName: generated-}
data: {}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: quota}
spec: {hard: {pods: 10}}
---
apiVersion: v1
kind: Endpoints
metadata: {name: manual}
subsets: [{addresses: [{ip: 192.0.2.1}], ports: [{port: 80}]}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: door}
spec: {defaultBackend: {service: {name: web, port: {number: 80}}}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: closed}
spec: {ingress: []}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: viewers}
roleRef: {kind: ClusterRole, name: view}
subjects: [{kind: User, name: ann}, {kind: Group, name: ops}, {kind: ServiceAccount, name: builder, apiGroup: ""}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: scaler}
spec: {maxReplicas: 3, scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: deployed}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: budget}
spec: {minAvailable: 0, selector: {matchExpressions: []}}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: slow}
provisioner: example.com/disks
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: low}
value: 0
