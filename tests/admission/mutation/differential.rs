//! Generated mutations, as a tenant's WasmPolicy in one namespace and as a MutatingAdmissionPolicy in another.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    time::Instant,
};

use serde_json::{Value, json};
use witgate_tests::{Setup, TestCluster, User, items, text, wait};

use super::generator::{Generator, WIDGETS};
use crate::{decisions::decisions, support::*};

const GROUP: &str = "admissionregistration.k8s.io/v1beta1";
const KINDS: [(&str, &str); 3] = [("", "Pod"), ("apps", "Deployment"), ("example.com", "Widget")];
/// The size of one round.
const POLICIES: usize = 90;
const OBJECTS: usize = 2;

/// What becomes of an object.
#[derive(Debug, PartialEq)]
enum Fate {
    Stored(Value),
    /// The mutations succeeded, and their result is no valid object.
    Invalid,
    Refused,
}

async fn fate(user: &User, object: &Value) -> (Fate, String) {
    match user.dry_run().create(object).await {
        Ok(stored) => {
            let unstable = json!({"namespace": null, "uid": null, "creationTimestamp": null, "managedFields": null});
            (Fate::Stored(with(stored, json!({"metadata": unstable}))), String::new())
        }
        Err(refusal) => (if refusal.code == 422 { Fate::Invalid } else { Fate::Refused }, refusal.message),
    }
}

/// Two namespaces whose objects get the same mutations.
struct Pair<'a> {
    cluster: &'a TestCluster,
    of_witgate: User,
    of_api_server: User,
}

impl<'a> Pair<'a> {
    async fn new(cluster: &'a TestCluster) -> Self {
        let of_api_server = cluster.admin().within(&cluster.namespace("native").await);
        let of_witgate = cluster.tenant("witgate").await;
        for user in [&of_api_server, &of_witgate] {
            wait("the default ServiceAccount", async || user.get("v1", "ServiceAccount", "default").await).await;
        }
        Self { cluster, of_witgate, of_api_server }
    }

    /// For the objects with the label `case`. Gives the WasmPolicy.
    async fn add(&self, case: &str, (group, kind): (&str, &str), cel: &Value) -> Value {
        let (namespace, selector) = (self.of_api_server.namespace(), json!({"matchLabels": {"case": case}}));
        let rule = json!({"apiGroups": [group], "apiVersions": ["v1"], "resources": ["*"], "operations": ["CREATE"]});
        let in_namespace = json!({"matchLabels": {"kubernetes.io/metadata.name": namespace}});
        let constraints =
            json!({"resourceRules": [rule], "objectSelector": selector, "namespaceSelector": in_namespace});
        let name = format!("{namespace}-{case}");
        for (kind, spec) in [
            (
                "MutatingAdmissionPolicy",
                with(cel.clone(), json!({"matchConstraints": constraints, "reinvocationPolicy": "Never"})),
            ),
            ("MutatingAdmissionPolicyBinding", json!({"policyName": name})),
        ] {
            let created =
                self.cluster.admin().create(with(object(kind, &name, spec), json!({"apiVersion": GROUP}))).await;
            created.unwrap_or_else(|refusal| panic!("{cel}: {refusal}"));
        }
        let spec =
            json!({"source": {"cel": cel}, "match": with(kinds(group, kind), json!({"labelSelector": selector}))});
        let created = self.of_witgate.create(object("WasmPolicy", case, spec)).await;
        created.unwrap_or_else(|refusal| panic!("{cel}: {refusal}"))
    }

    /// Waits for the API server, which takes up policies in order, and the schema of a new kind some time later.
    async fn await_in_force(&self, generator: &mut Generator) {
        let expression = "Object{spec: Object.spec{parts: [Object.spec.parts{name: 'last'}]}}";
        let cel = json!({"mutations": [{"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": expression}}]});
        self.cluster.ready(&self.add("last", KINDS[2], &cel).await).await;
        let (user, widget) = (self.of_api_server.dry_run(), generator.object("Widget", "last"));
        let is_mutated =
            async || user.create(&widget).await.is_ok_and(|stored| stored["spec"].to_string().contains("last"));
        wait("the policies to be in force", is_mutated).await;
    }
}

#[tokio::test]
async fn generated_mutations_agree_with_the_api_server() {
    let values = json!({"tenants": {"kinds": ["Pod", "Deployment.apps", "Widget.example.com"]}});
    let cluster = TestCluster::start(Setup::new().values(values).feature_gates("MutatingAdmissionPolicy=true")).await;
    cluster.admin().create(WIDGETS).await.unwrap();
    wait("Widgets", async || cluster.admin().api("example.com/v1", "Widget").await).await;
    let (seed, start) = (witgate_fuzz::seed(), Instant::now());
    let mut generator = Generator::new(seed);
    let (mut counts, mut differences) = (BTreeMap::<_, usize>::new(), Vec::new());
    let pair = loop {
        let (pair, mut cases) = (Pair::new(&cluster).await, Vec::new());
        for (number, kind) in (0..POLICIES).zip(KINDS.into_iter().cycle()) {
            let cel = generator.policy(kind.1);
            cases.push((pair.add(&format!("case-{number}"), kind, &cel).await, kind.1, cel));
        }
        pair.await_in_force(&mut generator).await;
        let as_admin = cluster.admin().within(pair.of_witgate.namespace());
        for (policy, kind, cel) in &cases {
            cluster.ready(policy).await;
            for _ in 0..OBJECTS {
                let object = generator.object(kind, text(policy, "/metadata/name"));
                let (expected, found) = tokio::join!(fate(&pair.of_api_server, &object), fate(&as_admin, &object));
                *counts.entry((*kind, matches!(expected.0, Fate::Stored(_)))).or_default() += 1;
                match (expected, found) {
                    (expected, found) if expected.0 == found.0 => {}
                    ((Fate::Stored(expected), _), (Fate::Stored(found), _)) => {
                        differences.push(format!(
                            "{cel}\non {object}\nwitgate differs by {}",
                            json_patch::diff(&expected, &found)
                        ));
                    }
                    ((_, expected), (_, found)) => {
                        differences.push(format!("{cel}\non {object}\nexpected {expected:?}, got {found:?}"))
                    }
                }
            }
        }
        if witgate_fuzz::length().is_none_or(|length| start.elapsed() >= length) {
            break pair;
        }
        for kind in ["MutatingAdmissionPolicyBinding", "MutatingAdmissionPolicy"] {
            cluster.admin().kubectl(["delete", kind, "--all", "--wait=false"]).await.success();
        }
    };
    _ = writeln!(io::stderr(), "fuzz mutations against the API server, seed {seed}, by kind and admission: {counts:?}");
    differences.sort_by_key(String::len);
    assert!(
        differences.is_empty(),
        "{} differences:\n{}",
        differences.len(),
        differences[..differences.len().min(10)].join("\n\n")
    );
    for (_, kind) in KINDS {
        assert!(counts[&(kind, true)] > counts[&(kind, false)], "too many are refused: {counts:?}");
    }
    the_schema_is_recorded_exported_and_followed(&pair, &generator.object("Widget", "last")).await;
}

/// The tenant has no ServiceAccount for its policy, and no right to read CRDs.
async fn the_schema_is_recorded_exported_and_followed(
    Pair { cluster, of_witgate: tenant, .. }: &Pair<'_>,
    widget: &Value,
) {
    let admin = cluster.admin().within(tenant.namespace()).dry_run();
    admin.create(widget).await.unwrap();
    let all = decisions(tenant).await;
    let decision = all.iter().find(|one| one["policy"]["name"] == "last").unwrap();
    mentions(&tenant.witgate(["replay", text(decision, "/id")]).await.success(), &["replayed: patched", "\"last\""]);

    let (directory, file) = (tempfile::tempdir().unwrap(), cluster.file("widget.json", widget.to_string()));
    let [directory, file] = [directory.path(), &file].map(|path| path.to_str().unwrap());
    tenant.witgate(["export", directory, "-n", tenant.namespace()]).await.success();
    let tested = tenant.witgate(["test", "-v", "-f", directory, "-f", file]).await;
    mentions(&tested.stderr, &["patched:", r#"{"name":"last","zone":"a"}"#]);

    cluster.admin().apply(WIDGETS.replace("default: a}", "default: z}")).await.unwrap();
    wait("the new schema", async || {
        admin.create(widget).await.ok()?;
        let latest = decisions(tenant).await.into_iter().rfind(|one| one["policy"]["name"] == "last")?;
        items(&latest["patch"]).any(|line| text(line, "").ends_with("/zone: \"z\"")).then_some(())
    })
    .await;
}
