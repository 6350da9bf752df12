//! The bars of the verbs that talk to a cluster, on a pseudo-terminal that util-linux's `script` provides.

use std::{fs, time::Duration};

use regex::Regex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use witgate_tests::{TestCluster, run, witgate_binary};

/// Two requests then take longer than a bar waits before it shows.
const LATENCY: Duration = Duration::from_millis(250);

/// Passes connections on to `server`, as a slow network would.
async fn relay(listener: TcpListener, server: String) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        let (mut from_client, mut to_client) = client.into_split();
        let (mut from_server, mut to_server) = TcpStream::connect(&server).await.unwrap().into_split();
        connections.spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await.map(drop) });
        connections.spawn(async move {
            let mut buffer = vec![0; 1 << 20];
            while let length @ 1.. = from_client.read(&mut buffer).await? {
                tokio::time::sleep(LATENCY).await;
                to_server.write_all(&buffer[..length]).await?;
            }
            Ok(())
        });
    }
}

#[tokio::test]
async fn push_and_export_draw_bars_and_erase_them() {
    let (cluster, directory) = (TestCluster::shared().await, tempfile::tempdir().unwrap());
    let (tenant, listener) = (cluster.tenant("bars").await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let direct = fs::read_to_string(tenant.kubeconfig()).unwrap();
    let server = Regex::new(r"https://([0-9.]+:[0-9]+)").unwrap().captures(&direct).unwrap()[1].to_owned();
    let slow = direct.replace(&server, &listener.local_addr().unwrap().to_string());
    fs::write(directory.path().join("kubeconfig"), slow).unwrap();
    fs::write(directory.path().join("labels.wasm"), witgate_test_guests::bytes("default-labels")).unwrap();
    let mut relaying = JoinSet::new();
    relaying.spawn(relay(listener, server));

    for (verb, bar, result) in [
        ("push labels.wasm --no-wait", r"Uploading \[[=> ]{30}\] .*B/.*KiB", "labels pushed: sha256:"),
        ("export exported", r"Exporting data \[[=> ]{30}\] [0-7]/7", "Exported to exported: policies 0, modules 1"),
    ] {
        let mut script = tenant.command("script");
        script.args(["-qec", &format!("stty rows 40 cols 100; \"$W\" {verb}"), "/dev/null"]).current_dir(&directory);
        script.env("W", witgate_binary()).envs([("SHELL", "/bin/sh"), ("TERM", "xterm"), ("KUBECONFIG", "kubeconfig")]);
        let shown = run(&mut script).await.success();
        let (drawn, after) = shown.rsplit_once("\x1b[2K").expect(&shown);
        let bar = Regex::new(bar).unwrap();
        assert!(bar.is_match(drawn) && after.contains(result) && !bar.is_match(after), "{shown:?}");
    }
}
