//! The container image, run as the Deployment would run it.

use std::{fs, path::Path};

use serde_json::Value;
use tokio::process::Command;
use witgate_tests::{NAMESPACE, Setup, TestCluster, items, repository, run, text, witgate_binary};

use crate::support::*;

fn read(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

async fn untar(archive: &Path, into: &Path) {
    fs::create_dir(into).unwrap();
    run(Command::new("tar").arg("-xf").arg(archive).arg("-C").arg(into)).await.success();
}

/// Builds the image, unpacks it into `dir/root` and gives its configuration.
async fn unpack(dir: &Path) -> Value {
    let (archive, layout) = (dir.join("image.tar"), dir.join("layout"));
    run(Command::new(repository().join("scripts/image")).arg(witgate_binary()).arg(&archive)).await.success();
    untar(&archive, &layout).await;
    let blob = async |descriptor: &Value| {
        let hash = text(descriptor, "/digest").strip_prefix("sha256:").unwrap();
        let path = layout.join("blobs/sha256").join(hash);
        assert!(run(Command::new("sha256sum").arg(&path)).await.success().starts_with(hash));
        assert_eq!(fs::metadata(&path).unwrap().len(), descriptor["size"]);
        path
    };
    let manifest = read(&blob(&read(&layout.join("index.json"))["manifests"][0]).await);
    assert_eq!(items(&manifest["layers"]).count(), 1, "there is no base image");
    untar(&blob(&manifest["layers"][0]).await, &dir.join("root")).await;
    read(&blob(&manifest["config"]).await)["config"].clone()
}

#[tokio::test]
async fn an_archive_holds_an_image_for_each_binarys_architecture_under_one_name() {
    let dir = tempfile::tempdir().unwrap();
    let mut script = Command::new(repository().join("scripts/image"));
    for (architecture, machine) in [("amd64", 62), ("arm64", 183)] {
        // Only the header is read.
        let (path, mut header) = (dir.path().join(architecture), b"\x7fELF".to_vec());
        header.resize(64, 0);
        header[18] = machine;
        fs::write(&path, header).unwrap();
        script.arg(path);
    }
    let archive = dir.path().join("image.tar");
    let said = run(script.arg(&archive)).await.success();
    assert!(said.contains("--set 'image.architectures={amd64,arm64}'"), "{said}");
    let reference = format!("{}:{}", archive.display(), env!("CARGO_PKG_VERSION"));
    for architecture in ["amd64", "arm64"] {
        let mut oras = Command::new("oras");
        oras.args([
            "manifest",
            "fetch-config",
            "--oci-layout",
            &reference,
            &format!("--platform=linux/{architecture}"),
        ]);
        assert_eq!(run(&mut oras).await.json()["config"]["Entrypoint"][0], format!("/{architecture}"));
    }
}

#[tokio::test]
async fn the_image_does_the_main_job_unprivileged_on_a_read_only_root() {
    let dir = tempfile::tempdir().unwrap();
    let (image, root) = (unpack(dir.path()).await, dir.path().join("root"));
    // The exporter of spans must start without the system's certificate authorities.
    let collector = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let values = serde_json::json!({"log": {"otlpEndpoint": format!("http://{}", collector.local_addr().unwrap())}});
    let cluster = TestCluster::start(Setup::new().values(values).stopped()).await;
    let deployment = cluster.admin().within(NAMESPACE).get("apps/v1", "Deployment", "witgate").await.unwrap();
    let security = &deployment["spec"]["template"]["spec"]["securityContext"];
    let (user, group) = (security["runAsUser"].to_string(), security["runAsGroup"].to_string());
    assert_eq!(image["User"], format!("{user}:{group}"));
    let (container, kubeconfig) = cluster.controller().pod().await;
    fs::copy(kubeconfig, root.join("kubeconfig")).unwrap();

    let mut bwrap = std::process::Command::new("bwrap");
    // It must also work as a user that it has never heard of, as OpenShift assigns one.
    bwrap.args(["--unshare-user", "--uid", "1000680000", "--gid", "0", "--cap-drop", "ALL", "--clearenv"]);
    bwrap.arg("--ro-bind").arg(&root).args(["/", "--ro-bind", "/proc", "/proc", "--dev", "/dev", "--chdir", "/"]);
    for mount in &container.mounts {
        bwrap.args(["--tmpfs", mount]);
    }
    let of_image = items(&image["Env"]).map(|variable| text(variable, "").split_once('=').unwrap());
    let of_pod = container.environment.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    for (name, value) in of_image.chain(of_pod).chain([("KUBECONFIG", "/kubeconfig")]) {
        bwrap.args(["--setenv", name, value]);
    }
    bwrap.args(items(&image["Entrypoint"]).map(|word| text(word, ""))).args(&container.arguments);
    cluster.controller().spawn_command(&mut bwrap);
    cluster.serving().await;

    guard_config_maps(&cluster).await;
    assert_enforced(cluster.admin()).await;
    generate_quota(&cluster).await;
}
