apiVersion: test.gatekeeper.sh/v1alpha1
kind: Suite
tests:
- name: baseline
  policy: baseline.yaml
  cases:
  - name: a plain Pod
    object: &plain
      apiVersion: v1
      kind: Pod
      metadata: {name: web}
      spec:
        containers: [{name: app, image: "app:1"}]
    assertions: [{violations: no}]
  - name: every rule is named
    object:
      apiVersion: v1
      kind: Pod
      metadata:
        name: agent
        annotations: {container.apparmor.security.beta.kubernetes.io/app: unconfined}
      spec:
        hostPID: true
        securityContext:
          seccompProfile: {type: Unconfined}
          seLinuxOptions: {type: spc_t}
          sysctls: [{name: kernel.msgmax, value: "1"}]
          windowsOptions: {hostProcess: true}
        volumes: [{name: root, hostPath: {path: /}}]
        initContainers: [{name: setup, image: "app:1", securityContext: {privileged: true}}]
        ephemeralContainers: [{name: debug, image: "app:1", securityContext: {capabilities: {add: [CHOWN, SYS_ADMIN]}}}]
        containers:
        - name: app
          image: "app:1"
          ports: [{containerPort: 80, hostPort: 80}]
          lifecycle: {preStop: {httpGet: {host: other.example.com, port: 80}}}
          securityContext: {procMount: Unmasked}
    assertions:
    - violations: 12
    - message: '^appArmor: the annotation \S+/app may not be "unconfined"$'
    - message: '^capabilities: container debug may not add the capability "SYS_ADMIN"$'
    - message: '^hostNamespaces: the Pod may not set hostPID to true$'
    - message: '^hostPathVolumes: volume root '
    - message: '^hostPorts: container app may not use the hostPort 80$'
    - message: '^hostProbes: container app may not set lifecycle.preStop.httpGet.host$'
    - message: '^hostProcess: the Pod '
    - message: '^privileged: container setup may not set securityContext.privileged to true$'
    - message: '^procMount: container app '
    - message: '^seLinux: .* to "spc_t"$'
    - message: '^seccomp: .* to "Unconfined"$'
    - message: '^sysctls: .* "kernel.msgmax"$'
  - name: a workload is judged by its template, annotations included
    object:
      apiVersion: batch/v1
      kind: CronJob
      metadata: {name: nightly}
      spec:
        jobTemplate:
          spec:
            template:
              metadata:
                annotations: {container.apparmor.security.beta.kubernetes.io/app: unconfined}
              spec: &host
                hostNetwork: true
                volumes: [{name: root, hostPath: {path: /}}]
                containers: [{name: app, image: "app:1"}]
    assertions: [{violations: 3}, {message: ^appArmor}]
  - name: an older workload can be scaled down
    object:
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request:
        operation: UPDATE
        kind: {group: apps, version: v1, kind: ReplicaSet}
        oldObject: &set {apiVersion: apps/v1, kind: ReplicaSet, metadata: {name: old}, spec: {replicas: 3, template: {spec: *host}}}
        object: {<<: *set, spec: {replicas: 0, template: {spec: *host}}}
    assertions: [{violations: no}]
  - name: but its template cannot change
    object:
      apiVersion: admission.k8s.io/v1
      kind: AdmissionReview
      request:
        operation: UPDATE
        kind: {group: apps, version: v1, kind: ReplicaSet}
        oldObject: *set
        object: {<<: *set, spec: {replicas: 3, template: {spec: {<<: *host, priority: 1}}}}
    assertions: [{violations: 2}]
- name: restricted
  policy: restricted.yaml
  cases:
  - name: a hardened Pod
    object:
      <<: *plain
      spec:
        securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
        volumes: [{name: scratch}, {name: model, image: {reference: "model:1"}}]
        containers:
        - name: app
          image: "app:1"
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL], add: [NET_BIND_SERVICE]}}
    assertions: [{violations: no}]
  - name: a plain Pod
    object: *plain
    assertions:
    - violations: 4
    - message: '^dropCapabilities: container app must list ALL '
    - message: '^privilegeEscalation: container app must set '
    - message: '^requireSeccomp: container app or the Pod must set '
    - message: '^runAsNonRoot: container app or the Pod must set '
  - name: Windows lacks the Linux fields
    object:
      <<: *plain
      spec: {os: {name: windows}, securityContext: {runAsNonRoot: true}, containers: [{name: app, image: "app:1"}]}
    assertions: [{violations: no}]
  - name: a user namespace excuses nothing by default
    object: &rootless
      <<: *plain
      spec:
        hostUsers: false
        containers: [{name: app, image: "app:1", securityContext: {runAsUser: 0, procMount: Unmasked}}]
    assertions: [{violations: 3, message: '^(runAsUser|runAsNonRoot|procMount):'}]
  - name: a type of volume that is not known
    object: {<<: *plain, spec: {volumes: [{name: data, future: {}}]}}
    assertions: [{violations: 1}, {message: '^volumeTypes: volume data may not be of the type future$'}]
- name: relaxed
  library: pod-security
  parameters:
    relaxForUserNamespaces: true
    skip: [dropCapabilities, privilegeEscalation, requireSeccomp, volumeTypes]
  cases:
  - name: root in a user namespace
    object: *rootless
    assertions: [{violations: no}]
  - name: the baseline still holds where a stricter rule is skipped
    object: {<<: *plain, spec: *host}
    assertions: [{violations: 3}, {message: ^hostPathVolumes}, {message: ^runAsNonRoot}]
- name: a misspelt rule
  library: pod-security
  parameters: {skip: [hostPort]}
  invalid: true
