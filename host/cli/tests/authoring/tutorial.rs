//! The tutorial, as a namespace's `admin` would type it.

use std::fs;

use witgate_tests::{TestCluster, repository, steps};

use crate::shell::{bash, follow};

#[tokio::test]
async fn every_command_of_the_tutorial_does_what_it_shows() {
    let cluster = TestCluster::shared().await;
    let tenant = cluster.tenant_named("team-a").await;
    let home = tempfile::TempDir::with_prefix("my projects").unwrap();
    let steps = steps(&fs::read_to_string(repository().join("docs/authors/tutorial.md")).unwrap());
    follow(bash(home.path(), Some(&tenant)), &steps).await;

    let module = tenant.get("witgate.dev/v1alpha1", "WasmModule", "no-latest").await.unwrap();
    let policy = tenant.get("witgate.dev/v1alpha1", "WasmPolicy", "no-latest").await.unwrap();
    let good = witgate_sandbox::digest(&fs::read(home.path().join("no-latest/good.wasm")).unwrap());
    assert_eq!(module["spec"]["revisions"][1]["digest"], good);
    assert_eq!(policy["status"]["active"]["digest"], good);
}
