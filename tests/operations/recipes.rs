//! The page of recipes, as it is written. Each recipe runs on the cluster that the recipes before it have left.

use std::{env, fs, path::Path};

use regex::Regex;
use serde_json::{Value, json};
use witgate_tests::{Setup, Step, TestCluster, User, repository, run, steps, wait, witgate_binary};

const WITGATE: &str = "witgate.dev/v1alpha1";
const TEAMS: [&str; 2] = ["team-a", "team-b"];
/// These commands change nothing, so they are repeated until the cluster has caught up.
const REPEATABLE: [&str; 3] = ["kubectl get ", "kubectl wait ", "witgate status "];

/// Saves the manifests of one section of the page in `dir`, and runs the section's commands there.
async fn follow(heading: &str, admin: &User, dir: &Path) {
    let page = fs::read_to_string(repository().join("docs/administrators/recipes.md")).unwrap();
    let (_, rest) = page.split_once(&format!("\n## {heading}\n")).expect("the page has this heading");
    let section = rest.split("\n## ").next().unwrap();
    for block in section.split("```yaml\n# ").skip(1) {
        let (file_name, rest) = block.split_once('\n').unwrap();
        let (manifest, _) = rest.split_once("```").unwrap();
        fs::write(dir.join(file_name), manifest).unwrap();
    }
    for step in steps(section) {
        if REPEATABLE.iter().any(|start| step.command.starts_with(start)) {
            wait(&step.command, async || run_step(&step, admin, dir).await).await;
        } else {
            run_step(&step, admin, dir).await.unwrap();
        }
    }
}

/// The command must succeed, or exit with 1 if its comment says so, and print the lines that the page shows.
async fn run_step(step: &Step, admin: &User, dir: &Path) -> Result<(), String> {
    let path = format!("{}:{}", witgate_binary().parent().unwrap().display(), env::var("PATH").unwrap());
    let mut bash = admin.command("bash");
    bash.arg("-c").arg(&step.command).current_dir(dir).env("PATH", path);
    let output = run(&mut bash).await;
    let printed = format!("{}\n{}", output.stdout, output.stderr);
    let expected_code = i32::from(step.command.contains("# exits with 1"));
    if output.code != Some(expected_code) {
        return Err(format!("`{}` ended with {:?}: {printed}", step.command, output.code));
    }
    for shown in &step.shown {
        let pattern = Regex::new(&format!("^{}$", regex::escape(shown).replace('…', ".*"))).unwrap();
        if !printed.lines().any(|line| pattern.is_match(line)) {
            return Err(format!("`{}` did not print {shown:?}: {printed}", step.command));
        }
    }
    Ok(())
}

/// Waits until an object has `value` at `pointer`, and gives the object.
async fn until_field(user: &User, [api_version, kind, name]: [&str; 3], pointer: &str, value: Value) -> Value {
    wait(&format!("{pointer} of the {kind} {name} to be {value}"), async || {
        let object = user.get(api_version, kind, name).await.unwrap_or_default();
        if object.pointer(pointer) == Some(&value) { Ok(object) } else { Err(object) }
    })
    .await
}

async fn until_pods_can_be_created(admin: &User) {
    for team in TEAMS {
        let user = admin.within(team);
        wait("the default ServiceAccount", async || user.get("v1", "ServiceAccount", "default").await).await;
    }
}

async fn block_exec(admin: &User, dir: &Path) {
    follow("Block exec", admin, dir).await;
    let stderr = admin.shell("kubectl attach shell -n team-a").await.failure();
    assert!(stderr.contains("only the group sre"), "{stderr}");

    // No Pod runs here, so a request that is admitted fails later, because the Pod has no node.
    let as_sre = "kubectl exec shell -n team-a --as=dana --as-group=sre --as-group=system:masters -- true";
    let stderr = admin.shell(as_sre).await.failure();
    assert!(stderr.contains("does not have a host assigned"), "{stderr}");
}

async fn cap_replicas(admin: &User, dir: &Path) {
    follow("Cap replicas", admin, dir).await;
    let deployment = admin.within("team-a").get("apps/v1", "Deployment", "web").await.unwrap();
    assert_eq!(deployment["spec"]["replicas"], 10);
}

async fn copy_secret(cluster: &TestCluster, dir: &Path) {
    let admin = cluster.admin();
    follow("Copy a Secret into namespaces", admin, dir).await;
    let platform = admin.within("platform");
    let original = platform.get("v1", "Secret", "regcred").await.unwrap();
    for team in TEAMS {
        let copy = admin.within(team).get("v1", "Secret", "regcred").await.unwrap();
        assert_eq!(copy["type"], original["type"]);
        assert_eq!(copy["data"], original["data"]);
    }

    let template = admin.get(WITGATE, "ClusterWasmTemplate", "copy-secret").await.unwrap();
    platform.delete("v1", "Secret", "regcred").await.unwrap();
    cluster.not_ready(&template, "RenderFailed").await;
    assert!(admin.within("team-a").get("v1", "Secret", "regcred").await.is_some());

    let mut changed = as_backed_up(original);
    // In Base64, this is {"auths":{}}.
    changed["data"] = json!({".dockerconfigjson": "eyJhdXRocyI6e319"});
    platform.create(&changed).await.unwrap();
    for team in TEAMS {
        until_field(&admin.within(team), ["v1", "Secret", "regcred"], "/data", changed["data"].clone()).await;
    }
    cluster.ready(&template).await;
}

async fn set_pull_secret(admin: &User, dir: &Path) {
    let team_b = admin.within("team-b");
    let theirs = json!({"imagePullSecrets": [{"name": "theirs"}]});
    team_b.patch("v1", "ServiceAccount", "default", theirs).await.unwrap();
    follow("Set a pull secret on the default ServiceAccount", admin, dir).await;
    let both = json!([{"name": "theirs"}, {"name": "regcred"}]);
    until_field(&team_b, ["v1", "ServiceAccount", "default"], "/imagePullSecrets", both).await;
}

/// As a backup tool saves an object: without what the API server has added.
fn as_backed_up(mut object: Value) -> Value {
    let metadata = object["metadata"].as_object_mut().unwrap();
    metadata.retain(|field, _| ["name", "namespace", "labels", "annotations"].contains(&field.as_str()));
    object.as_object_mut().unwrap().remove("status");
    object
}

/// The part of the backup that the page leaves to the reader's own tool. Namespaces come before their objects.
async fn back_up_namespaces(admin: &User) -> Vec<Value> {
    let mut objects = Vec::new();
    for namespace in ["platform", "team-a", "team-b"] {
        let user = admin.within(namespace);
        objects.push(user.get("v1", "Namespace", namespace).await.unwrap());
        objects.extend(user.list("v1", "Secret").await);
        objects.extend(user.list("v1", "ResourceQuota").await);
    }
    objects.into_iter().map(as_backed_up).collect()
}

/// Follows the page up to the backup. Gives the objects that the page does not save itself.
async fn set_up_and_back_up(dir: &Path) -> Vec<Value> {
    let cluster = TestCluster::start(Setup::new()).await;
    let admin = cluster.admin();
    follow("Before you start", admin, dir).await;
    until_pods_can_be_created(admin).await;
    block_exec(admin, dir).await;
    cap_replicas(admin, dir).await;
    copy_secret(&cluster, dir).await;
    set_pull_secret(admin, dir).await;
    follow("Roll a template out to a few namespaces first", admin, dir).await;

    // No recipe uploads a module, and the backup must hold modules too.
    let component = witgate_test_guests::path("pinned-images");
    admin.witgate(["push", component.to_str().unwrap(), "--name", "pinned-images", "-n", "team-a"]).await.success();
    follow("Back up", admin, dir).await;
    back_up_namespaces(admin).await
}

#[tokio::test]
async fn every_recipe_works_and_survives_a_restore_into_a_new_cluster() {
    let dir = tempfile::tempdir().unwrap();
    let backup = set_up_and_back_up(dir.path()).await;

    let cluster = TestCluster::start(Setup::new()).await;
    let admin = cluster.admin();
    let mut restored = Vec::new();
    for object in &backup {
        restored.push(admin.create(object).await.unwrap());
    }
    until_pods_can_be_created(admin).await;
    follow("Restore", admin, dir.path()).await;
    for object in &restored {
        assert_eq!(admin.refresh(object).await.unwrap()["metadata"]["uid"], object["metadata"]["uid"]);
    }
    wait("no object to be left over", async || admin.leftovers().await.is_empty()).await;

    let team_a = admin.within("team-a");
    cluster.ready(&team_a.get(WITGATE, "WasmModule", "pinned-images").await.unwrap()).await;
    let stderr = admin.shell("kubectl create deployment web -n team-a --image=web --replicas=11").await.failure();
    assert!(stderr.contains("11 replicas are too many"), "{stderr}");
    team_a.patch("v1", "ResourceQuota", "compute", json!({"spec": {"hard": {"pods": "99"}}})).await.unwrap();
    until_field(&team_a, ["v1", "ResourceQuota", "compute"], "/spec/hard/pods", json!("50")).await;
}
