//! `pod-security` beside the API server's own PodSecurity admission, on the same requests.

use std::collections::{BTreeMap, BTreeSet};

use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use witgate_tests::{Refusal, Setup, TestCluster, User, text, wait};

use super::generated::{Generated, generate};
use crate::support::*;

/// How Kubernetes' reason starts, and the rule at baseline and at restricted, if that level has one.
const REASONS: &[(&str, [&str; 2])] = &[
    ("forbidden AppArmor profile", ["appArmor"; 2]),
    ("forbidden sysctls", ["sysctls"; 2]),
    ("host namespaces", ["hostNamespaces"; 2]),
    ("hostPort", ["hostPorts"; 2]),
    ("hostProcess", ["hostProcess"; 2]),
    ("privileged", ["privileged"; 2]),
    ("probe or lifecycle host", ["hostProbes"; 2]),
    ("procMount", ["procMount"; 2]),
    ("seLinuxOptions", ["seLinux"; 2]),
    ("seccompProfile", ["seccomp", "requireSeccomp"]),
    ("hostPath volumes", ["hostPathVolumes", ""]),
    ("non-default capabilities", ["capabilities", ""]),
    ("allowPrivilegeEscalation != false", ["", "privilegeEscalation"]),
    ("restricted volume types", ["", "volumeTypes"]),
    ("runAsNonRoot != true", ["", "runAsNonRoot"]),
    ("runAsUser=0", ["", "runAsUser"]),
    ("unrestricted capabilities", ["", "dropCapabilities"]),
];

const LEVELS: [&str; 2] = ["baseline", "restricted"];

type Failed = BTreeSet<String>;

/// A namespace where Kubernetes enforces a level, and one where the policy does.
struct Pair {
    level: usize,
    kubernetes: User,
    witgate: User,
}

impl Pair {
    /// `older` Pods are stored before either side enforces anything.
    async fn new(cluster: &TestCluster, level: usize, is_relaxed: bool, older: &[Generated]) -> Self {
        let [kubernetes, witgate] = [cluster.namespace("standard").await, cluster.namespace("module").await];
        let [kubernetes, witgate] = [kubernetes, witgate].map(|namespace| cluster.admin().within(&namespace));
        for Generated { pod, .. } in older {
            let (in_kubernetes, in_witgate) = tokio::join!(kubernetes.create(pod), witgate.create(pod));
            in_kubernetes.and(in_witgate).unwrap_or_else(|refusal| panic!("{refusal}: {pod}"));
        }
        let labels = json!({
            "pod-security.kubernetes.io/enforce": LEVELS[level],
            "pod-security.kubernetes.io/enforce-version": "v1.34",
        });
        let labelled = json!({"metadata": {"labels": labels}});
        kubernetes.patch("v1", "Namespace", kubernetes.namespace(), labelled).await.expect("the labels are valid");
        let parameters = json!({"level": LEVELS[level], "relaxForUserNamespaces": is_relaxed});
        let spec = json!({"source": {"library": "pod-security"}, "parameters": parameters});
        enforce(cluster, &witgate, object("WasmPolicy", "standard", spec)).await;

        let pair = Self { level, kubernetes: kubernetes.dry_run(), witgate: witgate.dry_run() };
        let bad = with(pod("bad", "app"), json!({"spec": {"hostPID": true}}));
        wait("Kubernetes to see the labels", async || pair.kubernetes.create(&bad).await.is_err()).await;
        pair
    }

    /// Sends one request to both, and gives the rules that it fails on both.
    async fn agreed(&self, what: &Value, send: impl AsyncFn(&User) -> Result<Value, Refusal>) -> Failed {
        let (of_kubernetes, of_witgate) = tokio::join!(send(&self.kubernetes), send(&self.witgate));
        let (of_kubernetes, of_witgate) =
            (of_kubernetes.err().map(|refusal| refusal.message), of_witgate.err().map(|refusal| refusal.message));
        let context =
            format!("at {}, {what}\nKubernetes: {of_kubernetes:?}\nwitgate: {of_witgate:?}", LEVELS[self.level]);
        assert_eq!(of_witgate.is_some(), of_kubernetes.is_some(), "{context}");
        let Some((of_kubernetes, of_witgate)) = of_kubernetes.zip(of_witgate) else { return Failed::new() };

        let (_, reasons) =
            of_kubernetes.split_once(":v1.34\": ").unwrap_or_else(|| panic!("another refusal {context}"));
        let rule_of = |reason: &str| REASONS.iter().find(|(start, _)| reason.starts_with(start));
        let expected: Failed = (reasons.split("), "))
            .map(|reason| rule_of(reason).unwrap_or_else(|| panic!("an unknown reason {context}")).1[self.level].into())
            .collect();
        let named = |message: &str| message.split_once(':').map_or(message, |(rule, _)| rule).to_owned();
        assert_eq!(of_witgate.split("[standard] ").skip(1).map(named).collect::<Failed>(), expected, "{context}");
        expected
    }

    /// Gives the rules that each Pod fails.
    async fn create_all(&self, pods: &[Generated]) -> Vec<Failed> {
        let mut verdicts = Vec::new();
        for Generated { pod, .. } in pods {
            verdicts.push(self.agreed(pod, async |user| user.create(pod).await).await);
        }
        verdicts
    }
}

#[tokio::test]
async fn both_levels_fail_the_same_rules_as_kubernetes() {
    let cluster = TestCluster::shared().await;
    let pods: Vec<_> = (0..400).map(generate).collect();
    for (level, name) in LEVELS.into_iter().enumerate() {
        let verdicts = Pair::new(&cluster, level, false, &[]).await.create_all(&pods).await;
        let admitted = verdicts.iter().filter(|failed| failed.is_empty()).count();
        let rules = REASONS.iter().map(|(_, rules)| rules[level]).filter(|rule| !rule.is_empty());
        let failures: BTreeMap<_, _> =
            rules.map(|rule| (rule, verdicts.iter().filter(|failed| failed.contains(rule)).count())).collect();
        println!("{name}: {admitted} of {} admitted; failures: {failures:?}", pods.len());
        // A Pod that is admitted has passed every rule.
        assert!(admitted >= 50 && failures.values().all(|count| *count >= 5));
    }
}

#[tokio::test]
async fn the_same_updates_are_exempt_and_ephemeral_containers_are_judged_alike() {
    let cluster = TestCluster::shared().await;
    let pods: Vec<_> = (1000..1040).map(generate).collect();
    for level in 0..LEVELS.len() {
        let pair = Pair::new(&cluster, level, false, &pods).await;
        let (mut exempted, mut denied_for_the_debugger, mut debugged) = (0, 0, 0);
        for Generated { pod, ephemeral_container } in &pods {
            let name = text(pod, "/metadata/name");
            let update = async |subresource: &str, patch: Value| {
                let send = async |user: &User| {
                    let (api, options) = (user.api("v1", "Pod").await?, PatchParams::default().dry_run());
                    Ok(json!(api.patch_subresource(subresource, name, &options, &Patch::Strategic(&patch)).await?))
                };
                pair.agreed(&json!([pod, patch]), send).await
            };
            let harmless = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"activeDeadlineSeconds": 60}});
            assert_eq!(update("", harmless).await, Failed::new());
            let (list, first) = if pod["spec"]["initContainers"].is_array() {
                ("initContainers", "init")
            } else {
                ("containers", "app-0")
            };
            let with_new_image = update("", json!({"spec": {list: [{"name": first, "image": "app:2"}]}})).await;
            let debugging = json!({"spec": {"ephemeralContainers": [ephemeral_container]}});
            let with_debugger = update("ephemeralcontainers", debugging).await;
            exempted += usize::from(!with_new_image.is_empty());
            denied_for_the_debugger += usize::from(with_debugger.len() > with_new_image.len());
            debugged += usize::from(with_debugger.is_empty());
        }
        let seen = [exempted, denied_for_the_debugger, debugged];
        assert!(seen.iter().all(|count| *count >= 3), "{seen:?}");
    }
}

#[tokio::test]
async fn user_namespaces_relax_the_same_rules_as_behind_the_feature_gate() {
    let gates = "UserNamespacesPodSecurityStandards=true,ImageVolume=true";
    let cluster = TestCluster::start(Setup::new().feature_gates(gates)).await;
    // Every fourth seed takes the most risks.
    let pods: Vec<_> = (0..120).map(|index| generate(2003 + 4 * index)).collect();
    for level in 0..LEVELS.len() {
        let verdicts = Pair::new(&cluster, level, true, &[]).await.create_all(&pods).await;
        for (field, rule) in [
            (r#""procMount":"Unmasked""#, "procMount"),
            (r#""runAsNonRoot":false"#, "runAsNonRoot"),
            (r#""runAsUser":0"#, "runAsUser"),
            (r#""reference":"#, "volumeTypes"),
        ] {
            let is_excused = |(generated, failed): (&Generated, &Failed)| {
                generated.pod.to_string().contains(field) && !failed.contains(rule)
            };
            assert!(pods.iter().zip(&verdicts).any(is_excused), "no Pod with {field} passed {rule}");
        }
    }
}
