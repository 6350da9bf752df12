//! The image and the chart, with their defaults, on a node that really runs Pods. `make test-node` runs these.

#![allow(clippy::unwrap_used, reason = "a test that cannot set itself up fails")]

mod availability;
mod install;
mod network;
mod release;
#[path = "../operations/support.rs"]
#[expect(dead_code, reason = "these tests need only some of it")]
mod support;

use witgate_tests::Node;

/// Runs `test` on a node of its own, where the module `pinned-images.wasm` is an input.
fn on_node(test: impl AsyncFnOnce(Node)) {
    Node::test(|| vec![witgate_test_guests::path("pinned-images")], test);
}

/// Installs the chart, and puts a policy on ConfigMaps in force.
async fn install_with_policy(node: &Node, values: &[&str]) {
    node.install(values).await.success();
    node.cluster().serving().await;
    support::guard_config_maps(node.cluster()).await;
}
