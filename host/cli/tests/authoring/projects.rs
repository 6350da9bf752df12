//! Each project that `witgate new` starts, taken through its README to a cluster with the default limits.

use std::fs;

use tempfile::TempDir;
use witgate_tests::{TestCluster, User, steps, wait};

use crate::shell::{bash, console, follow};

/// Starts the project `name` in a new directory, and runs every command of its README as a new tenant.
async fn follow_readme(name: &str, flags: &str) -> (TempDir, User, Vec<String>) {
    let (home, tenant) = (tempfile::tempdir().unwrap(), TestCluster::shared().await.tenant(name).await);
    console(bash(home.path(), None), &format!("$ witgate new {name} {flags}")).await;
    let project = home.path().join(name);
    let readme = fs::read_to_string(project.join("README.md")).unwrap().replace("NAMESPACE", tenant.namespace());
    let outputs = follow(bash(&project, Some(&tenant)), &steps(&readme)).await;
    (home, tenant, outputs)
}

async fn check_policy(name: &str, flags: &str) -> TempDir {
    const DENIAL: &str = "container web may not use the tag latest";
    let (home, tenant, outputs) = follow_readme(name, flags).await;
    assert_eq!(outputs.iter().filter(|output| output.contains(DENIAL)).count(), 2, "{outputs:?}");
    let in_force = format!(
        "$ kubectl wait --for=condition=Ready --timeout=2m wasmpolicy/{name}
        $ kubectl create -f allowed.yaml --dry-run=server
        $ kubectl create -f example.yaml # exits with 1
        …{DENIAL}"
    );
    console(bash(&home.path().join(name), Some(&tenant)), &in_force).await;
    home
}

async fn check_template(name: &str, flags: &str) -> TempDir {
    let (home, tenant, outputs) = follow_readme(name, flags).await;
    let rendering = outputs.iter().filter(|output| output.contains("kind: PodDisruptionBudget"));
    assert_eq!(rendering.count(), 2, "{outputs:?}");
    tenant.apply(fs::read_to_string(home.path().join(name).join("example.yaml")).unwrap()).await.unwrap();
    let budget = wait("the budget", async || tenant.get("policy/v1", "PodDisruptionBudget", "web").await).await;
    assert_eq!(budget["spec"]["selector"]["matchLabels"]["app"], "web");
    home
}

#[tokio::test]
async fn a_rust_policy_works_and_a_broken_edit_spoils_nothing() {
    let home = check_policy("in-rust", "").await;
    let private = r#"$ grep -c 'serde_json-[0-9.]*/src/' in-rust.wasm
        $ grep -cF -e "$PWD" -e registry/src in-rust.wasm # exits with 1"#;
    console(bash(&home.path().join("in-rust"), None), private).await;
    let broken = "$ cp in-rust.wasm built
        $ echo 'fn broken(' > src/lib.rs
        $ witgate build Cargo.toml # exits with 1
        …src/lib.rs:1…
        $ echo > src/lib.rs
        $ witgate build # exits with 1
        …exports neither `review` nor `render`…
        $ cmp in-rust.wasm built";
    console(bash(&home.path().join("in-rust"), None), broken).await;
}

#[tokio::test]
async fn a_rust_template_works() {
    let home = check_template("rust-budget", "--template").await;
    console(bash(&home.path().join("rust-budget"), None), "$ cargo test\ntest result: ok. 1 passed…").await;
}

#[tokio::test]
async fn a_rego_policy_works() {
    check_policy("in-rego", "--rego").await;
}

#[tokio::test]
async fn a_cel_policy_works() {
    check_policy("in-cel", "--cel").await;
}

#[tokio::test]
async fn a_jinja_template_works() {
    check_template("in-jinja", "--jinja").await;
}

#[tokio::test]
async fn a_typescript_policy_works() {
    let home = check_policy("in-typescript", "--typescript").await;
    let whole = "$ witgate verify .
        PASS
        $ witgate test -f . < /dev/null # exits with 1
        …may not use the tag latest…
        $ touch -d tomorrow app.ts && witgate verify suite.yaml
        …is older than its source…app.ts…";
    console(bash(&home.path().join("in-typescript"), None), whole).await;
}

#[tokio::test]
async fn a_typescript_template_works() {
    check_template("typescript-budget", "--typescript --template").await;
}

#[tokio::test]
async fn a_python_policy_works() {
    let home = check_policy("in-python", "--python").await;
    // With no bytecode in use, the paths in the bytecode of the user's own Python stay out too.
    let private = r#"$ grep -cF "$PWD" in-python.wasm # exits with 1
        $ test -e __pycache__ # exits with 1"#;
    console(bash(&home.path().join("in-python"), None), private).await;
}

/// Python takes long to compile, so this one stays off the cluster.
#[tokio::test]
async fn a_python_template_made_from_the_wit_alone_passes_its_suite() {
    let home = tempfile::tempdir().unwrap();
    let commands = "$ witgate new budget --python --template && cd budget
        $ componentize-py -d wit -w template componentize app -o budget.wasm
        $ witgate verify suite.yaml
        PASS";
    console(bash(home.path(), None), commands).await;
}
