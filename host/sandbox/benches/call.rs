//! The CPU that an uploaded Rust policy adds to a 5 KB request, fresh instance included. Fails above the target.

use std::{
    error::Error,
    time::{Duration, Instant, SystemTime},
};

use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};
use witgate_limits::Limits;
use witgate_sandbox::{Call, ReviewStep};

const TARGET: Duration = Duration::from_micros(100);
const BATCHES: usize = 15;
const CALLS: u32 = 500;

fn request() -> String {
    let container = |index| {
        let variable =
            |number| json!({"name": format!("SETTING_{number}"), "value": format!("value-{index}-{number}")});
        json!({
            "name": format!("app-{index}"),
            "image": format!("registry.example.com/team/app-{index}:1.2.3"),
            "env": (0..28).map(variable).collect::<Value>(),
            "ports": [{"name": "http", "containerPort": 8080, "protocol": "TCP"}],
            "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "256Mi"}},
            "securityContext": {"runAsNonRoot": true, "capabilities": {"drop": ["ALL"]}},
        })
    };
    let metadata = json!({"name": "web", "namespace": "team-a", "labels": {"app": "web", "tier": "frontend"}});
    let spec = json!({"containers": (0..3).map(container).collect::<Value>()});
    let request = json!({
        "kind": {"group": "", "version": "v1", "kind": "Pod"},
        "operation": "CREATE",
        "name": "web",
        "namespace": "team-a",
        "userInfo": {"username": "deployer", "groups": ["system:authenticated"]},
        "object": {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec},
    });
    request.to_string()
}

/// Of the whole process, so that the ticker's share counts too.
fn cpu_time() -> Result<Duration, Box<dyn Error>> {
    Ok(clock_gettime(ClockId::ProcessCPUTime).try_into()?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let policy = witgate_test_guests::sandbox(Limits::default()).load(&witgate_test_guests::bytes("pinned-images"))?;
    let (request, parameters) = (request(), r#"{"registries":["registry.example.com"]}"#);
    let mut batches = Vec::new();
    for _ in 0..BATCHES {
        let before = cpu_time()?;
        for _ in 0..CALLS {
            let mut call = Call::new(Instant::now() + Duration::from_secs(60), SystemTime::now(), 0);
            let step = policy.review(&mut call, &request, parameters, &[])?;
            assert!(matches!(step, ReviewStep::Done(verdict) if verdict.violations.is_empty()));
        }
        batches.push((cpu_time()? - before) / CALLS);
    }
    batches.sort();
    let median = batches[BATCHES / 2];
    println!("pinned-images on a request of {} bytes: {median:.1?} of CPU a call (target: {TARGET:?})", request.len());
    if median < TARGET { Ok(()) } else { Err("the target is missed".into()) }
}
