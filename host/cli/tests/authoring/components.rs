//! The page on built components, with the real `wasmtime`.

use std::fs;

use witgate_tests::{repository, steps};

use crate::shell::{bash, console, follow};

#[tokio::test]
async fn every_command_of_the_page_does_what_it_shows() {
    let home = tempfile::tempdir().unwrap();
    let steps = steps(&fs::read_to_string(repository().join("docs/components.md")).unwrap());
    follow(bash(home.path(), None), &steps).await;
}

#[tokio::test]
async fn rego_that_is_called_without_its_inventory_fails_and_does_not_allow() {
    let home = tempfile::tempdir().unwrap();
    let rego = "package p\nviolation contains {\"msg\": name} if data.inventory.cluster.v1.Namespace[name]";
    fs::write(home.path().join("p.rego"), rego).unwrap();
    let commands = r#"$ witgate build p.rego
        $ wasmtime run --invoke 'review("{}", "{}", [])' p.wasm
        err("it reads data.inventory…"#;
    console(bash(home.path(), None), commands).await;
}
