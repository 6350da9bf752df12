//! What runs on the node, beside the control plane.

use std::{fs, net::Ipv4Addr, process::Command};

use serde_json::json;

use super::{PAUSE_IMAGE, isolation};
use crate::{control_plane::ControlPlane, process::tail, run, wait};

pub(super) const NAME: &str = "node";
pub(crate) const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 168, 77, 1);
/// The start of the range of Services, which has 16 bits.
pub(crate) const SERVICES: Ipv4Addr = Ipv4Addr::new(10, 96, 0, 0);
const PODS: &str = "10.244.0.0/24";

/// Gives the namespaces a name, writable directories, and an interface whose other end leads nowhere.
pub(super) async fn prepare_host() {
    let script = format!(
        "hostname {NAME}
        mount --make-rshared /
        for path in /run /var/lib /var/log; do mount --types tmpfs none $path; done
        ip link add uplink type veth peer name nowhere
        ip address add {ADDRESS}/24 dev uplink
        for link in lo uplink nowhere; do ip link set $link up; done
        ip route add default dev uplink"
    );
    run(tokio::process::Command::new("sh").args(["-e", "-c", &script])).await.success();
}

pub(super) async fn start(plane: &ControlPlane) {
    start_containerd(plane).await;
    let kubeconfig = async |user, group| plane.user(user, group, "default").await.kubeconfig().to_owned();

    let mut scheduler = Command::new("kube-scheduler");
    scheduler.arg("--kubeconfig").arg(kubeconfig("system:kube-scheduler", None).await);
    plane.start_server("kube-scheduler", scheduler.args(["--leader-elect=false", "--secure-port=0"]));

    let configuration = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "featureGates": {"KubeletInUserNamespace": true},
        "authentication": {"x509": {"clientCAFile": plane.group.path("ca.crt")}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "volumePluginDir": plane.group.path("volume-plugins"),
        "resolvConf": "",
        "makeIPTablesUtilChains": false,
        // Cgroups, swap and the disk are the machine's.
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": [],
        "failSwapOn": false,
        "localStorageCapacityIsolation": false,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "1Mi"},
    });
    let mut kubelet = Command::new("kubelet");
    kubelet.arg("--config").arg(plane.group.write("kubelet.json", configuration.to_string()));
    kubelet.arg("--kubeconfig").arg(kubeconfig("system:node:node", Some("system:nodes")).await);
    kubelet.arg("--root-dir").arg(plane.group.path("kubelet"));
    plane.start_server("kubelet", kubelet.args(["--cert-dir=kubelet-certificates", &format!("--node-ip={ADDRESS}")]));

    let mut proxy = Command::new("kube-proxy");
    proxy.arg("--kubeconfig").arg(kubeconfig("system:kube-proxy", None).await);
    proxy.args(["--proxy-mode=nftables", &format!("--cluster-cidr={PODS}")]);
    // These zeros keep it from changing settings that belong to the machine.
    proxy.args(["--oom-score-adj=0", "--conntrack-max-per-core=0"]);
    proxy.args(["--conntrack-tcp-timeout-established=0", "--conntrack-tcp-timeout-close-wait=0"]);
    plane.start_server("kube-proxy", &mut proxy);
}

async fn start_containerd(plane: &ControlPlane) {
    let bridge = json!({
        "type": "bridge",
        "isDefaultGateway": true,
        "hairpinMode": true,
        "ipam": {"type": "host-local", "subnet": PODS},
    });
    fs::create_dir(plane.group.path("cni")).expect("the temporary directory is writable");
    let network = json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]});
    plane.group.write("cni/pods.conflist", network.to_string());

    let (root, networks) = (plane.group.path("containerd"), plane.group.path("cni"));
    let plugins = isolation::shared_dir().join("debian/usr/lib/cni");
    let configuration = format!(
        r#"version = 2
        root = {root:?}
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE_IMAGE}"
        cni = {{bin_dir = {plugins:?}, conf_dir = {networks:?}}}
        disable_apparmor = true
        disable_cgroup = true
        restrict_oom_score_adj = true"#
    );
    let mut containerd = Command::new("containerd");
    plane.start_server(
        "containerd",
        containerd.arg("--config").arg(plane.group.write("containerd.toml", configuration)),
    );
    wait("containerd to answer", async || {
        plane.assert_running();
        run(tokio::process::Command::new("ctr").arg("version")).await.code == Some(0)
    })
    .await;
}

/// Prints the end of the kubelet's log and of each container's.
pub(super) fn print_logs(plane: &ControlPlane) {
    let containers = fs::read_dir("/var/log/containers").into_iter().flatten().flatten().map(|entry| entry.path());
    for log in [plane.group.path("kubelet.log")].into_iter().chain(containers) {
        eprintln!("---- the end of {} ----\n{}", log.display(), tail(&log));
    }
}
