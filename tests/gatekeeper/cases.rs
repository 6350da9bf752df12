//! gatekeeper-library, from the directory that `WITGATE_CASES` names, in a cluster.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Instant,
};

use futures::future::join_all;
use serde_json::{Value, json};
use witgate_tests::{AuditEntry, Setup, TestCluster, User, documents, items, text, wait};

use crate::support::*;

struct Test {
    name: String,
    directory: PathBuf,
    /// Renamed, since the suites share names.
    constraint: Value,
    cases: Vec<Value>,
}

fn read(directory: &Path, file: &Value) -> Vec<Value> {
    documents(&fs::read_to_string(directory.join(file.as_str().unwrap())).unwrap())
}

fn library() -> (Vec<PathBuf>, Vec<Test>) {
    let root = PathBuf::from(std::env::var_os("WITGATE_CASES").expect("WITGATE_CASES names the directory of cases"));
    let entries = |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut directories: Vec<_> = entries(root.join("gatekeeper-library")).flat_map(entries).collect();
    directories.sort();
    let mut tests = Vec::new();
    for directory in &directories {
        for test in items(&read(directory, &json!("suite.yaml"))[0]["tests"]) {
            let constraint = with(
                read(directory, &test["constraint"]).remove(0),
                "metadata.name",
                json!(format!("c{}", tests.len())),
            );
            let name = format!("{}/{}", directory.file_name().unwrap().display(), text(test, "/name"));
            tests.push(Test {
                name,
                directory: directory.clone(),
                constraint,
                cases: items(&test["cases"]).cloned().collect(),
            });
        }
    }
    (directories.iter().map(|directory| directory.join("template.yaml")).collect(), tests)
}

/// Someone whom a waiver exempts from every Constraint.
async fn exempt_user(cluster: &TestCluster, tests: &[Test]) -> User {
    cluster
        .admin()
        .kubectl(["create", "clusterrolebinding", "exempt", "--clusterrole=cluster-admin", "--user=exempt"])
        .await
        .success();
    let policies: Value = tests
        .iter()
        .map(|test| json!({"kind": test.constraint["kind"], "name": test.constraint["metadata"]["name"]}))
        .collect();
    let spec = json!({"policies": policies, "users": ["exempt"], "reason": "tests", "expires": "2100-01-01T00:00:00Z"});
    cluster.admin().apply(object("witgate.dev/v1alpha1", "PolicyWaiver", "exempt", spec)).await.unwrap();
    cluster.user("exempt", "default").await
}

async fn apply_library(cluster: &TestCluster, templates: &[PathBuf], tests: &[Test]) {
    let admin = cluster.admin();
    let kinds = [
        ("", "Service"),
        ("apps", "Deployment"),
        ("autoscaling", "HorizontalPodAutoscaler"),
        ("policy", "PodDisruptionBudget"),
        ("storage.k8s.io", "StorageClass"),
        ("networking.k8s.io", "Ingress"),
    ];
    enforce(cluster, &sync_set("library", &kinds)).await;
    let files = templates.iter().flat_map(|file| ["-f", file.to_str().unwrap()]);
    admin.kubectl(["apply"].into_iter().chain(files)).await.success();
    let until_ready = async |kind, count| {
        wait(kind, async || {
            let all = admin.kubectl(["get", kind, "-o", "json"]).await.json();
            let is_ready = |object: &&Value| {
                condition(object, "Ready")["status"] == "True" && condition(object, "Synced")["status"] != "False"
            };
            let unready: Vec<_> = items(&all["items"])
                .filter(|object| !is_ready(object))
                .map(|object| object["status"]["conditions"].clone())
                .collect();
            if unready.is_empty() && items(&all["items"]).count() == count { Ok(()) } else { Err(unready) }
        })
        .await;
    };
    until_ready("constrainttemplates", 49).await;
    for test in tests {
        wait("the kind", async || admin.api(CONSTRAINTS, text(&test.constraint, "/kind")).await).await;
    }
    let all: Vec<_> = tests.iter().map(|test| &test.constraint).collect();
    let file = cluster.file("constraints.json", json!({"apiVersion": "v1", "kind": "List", "items": all}).to_string());
    admin.kubectl(["apply", "-f", file.to_str().unwrap()]).await.success();
    until_ready("constraints", 75).await;
}

/// Whether the sample gets its suite's verdict. None if it, or an object of its inventory, is not valid.
async fn judge(admin: &User, exempt: &User, test: &Test, case: &Value) -> Option<bool> {
    let sample = read(&test.directory, &case["object"]).remove(0);
    // That the name is taken shows only after admission.
    if exempt.dry_run().create(&sample).await.is_err_and(|refusal| refusal.code != 409) {
        return None;
    }
    let mut stocked = Vec::new();
    for object in items(&case["inventory"]).flat_map(|file| read(&test.directory, file)) {
        stocked.push(exempt.create(object).await.ok());
    }
    let expected = items(&case["assertions"])
        .any(|assertion| ![json!("no"), json!(false), json!(0)].contains(&assertion["violations"]));
    let (mark, began) = (format!("[{}] ", text(&test.constraint, "/metadata/name")), Instant::now());
    let agrees = async || {
        admin.dry_run().create(&sample).await.is_err_and(|refusal| refusal.message.contains(&mark)) == expected
    };
    // The inventory follows a moment later, that of the case before too.
    let outcome =
        wait("the verdict", async || Some(agrees().await).filter(|agrees| *agrees || began.elapsed().as_secs() >= 3))
            .await;
    for object in stocked.iter().flatten() {
        let owner = exempt.within(object["metadata"]["namespace"].as_str().unwrap_or_default());
        owner.delete(text(object, "/apiVersion"), text(object, "/kind"), text(object, "/metadata/name")).await.unwrap();
    }
    stocked.iter().all(Option::is_some).then_some(outcome)
}

async fn generations(admin: &User) -> String {
    let columns = "-o=custom-columns=NAME:.metadata.name,GENERATION:.metadata.generation";
    admin.kubectl(["get", "crds,constrainttemplates,constraints", columns]).await.success()
}

fn stamp(constraint: &Value) -> Option<&str> {
    constraint["status"]["auditTimestamp"].as_str()
}

/// All Constraints, once audit has stamped each of them `rounds` more times.
async fn after_rounds(admin: &User, rounds: usize) -> Vec<Value> {
    let read = async || -> Vec<Value> {
        items(&admin.kubectl(["get", "constraints", "-o", "json"]).await.json()["items"]).cloned().collect()
    };
    let mut last = read().await;
    for _ in 0..rounds {
        let is_later = |new: &Vec<Value>| new.iter().zip(&last).all(|(new, old)| stamp(new) > stamp(old));
        last = wait("a round of audit", async || Some(read().await).filter(is_later)).await;
    }
    last
}

/// Each of the `writes` to this Constraint made a revision, and each revision since has moved the time alone.
async fn assert_only_stamped(admin: &User, constraint: &Value, writes: &[AuditEntry]) {
    let [kind, name, version] =
        ["/kind", "/metadata/name", "/metadata/resourceVersion"].map(|path| text(constraint, path));
    let count = writes.iter().filter(|write| write.name == name && write.code == 200).count();
    assert!(count > 0, "{name} was never stamped");
    let query = format!("watch=1&timeoutSeconds=2&fieldSelector=metadata.name%3D{name}&resourceVersion={version}");
    let path = format!("/apis/{CONSTRAINTS}/{}?{query}", kind.to_lowercase());
    let revisions = wait(&format!("{count} revisions of {name}"), async || {
        let events = admin.get_text(&path).await.unwrap();
        let revision = |line| serde_json::from_str::<Value>(line).unwrap()["object"].take();
        let revisions: Vec<_> = events.lines().map(revision).collect();
        if revisions.len() >= count { Ok(revisions) } else { Err(revisions) }
    })
    .await;
    let timeless = |revision: &Value| {
        let moving = ["status.auditTimestamp", "metadata.resourceVersion", "metadata.managedFields"];
        moving.into_iter().fold(revision.clone(), |object, path| with(object, path, Value::Null))
    };
    for (old, new) in [constraint].into_iter().chain(&revisions).zip(&revisions) {
        assert_eq!(timeless(new), timeless(old));
        assert!(stamp(new) > stamp(old), "{name} was written without a later time");
    }
}

#[tokio::test]
#[ignore = "needs WITGATE_CASES"]
async fn gatekeeper_library_gives_its_verdicts_in_a_cluster_and_comes_to_rest() {
    let (templates, tests) = library();
    let values = json!({"webhook": {"exemptNamespaces": []}, "audit": {"interval": "6s"}});
    let cluster = TestCluster::start(Setup::new().values(values)).await;
    let (admin, exempt) = (cluster.admin(), exempt_user(&cluster, &tests).await);
    cluster.tenant_named("gatekeeper-system").await;
    // Or every Pod would be given a volume that its sample lacks.
    admin.patch("v1", "ServiceAccount", "default", json!({"automountServiceAccountToken": false})).await.unwrap();
    apply_library(&cluster, &templates, &tests).await;

    let (mut judged, mut wrong) = (0, Vec::new());
    for (test, case) in tests.iter().flat_map(|test| test.cases.iter().map(move |case| (test, case))) {
        let name = format!("{}/{}", test.name, text(case, "/name"));
        let Some(agrees) = judge(admin, &exempt, test, case).await else {
            println!("not valid: {name}");
            continue;
        };
        judged += 1;
        if !agrees {
            wrong.push(name);
        }
    }
    println!("judged {judged} samples");
    assert!(wrong.is_empty(), "other verdicts than their suites': {wrong:?}");
    assert!(judged >= 200, "only {judged} samples are valid");

    // What the last samples did to the inventory shows only after a whole round.
    let constraints = after_rounds(admin, 2).await;
    let (audit, before) = (cluster.audit(), generations(admin).await);
    assert!(
        constraints.iter().any(|constraint| constraint["status"]["totalViolations"].as_u64() > Some(0)),
        "audit found nothing"
    );
    after_rounds(admin, 1).await;
    cluster.controller().stop().await;
    cluster.controller().start().await;
    after_rounds(admin, 2).await;

    let is_status = |entry: &AuditEntry| entry.subresource == "status" && entry.uri.contains(CONSTRAINTS);
    let (stamps, others): (Vec<_>, Vec<_>) = audit.writes_after_outage().into_iter().partition(is_status);
    assert_eq!(others, []);
    join_all(constraints.iter().map(|constraint| assert_only_stamped(admin, constraint, &stamps))).await;
    assert_eq!(generations(admin).await, before);
}
