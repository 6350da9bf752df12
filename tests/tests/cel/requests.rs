//! Generates creations, updates and deletions of built-in and custom objects.

use serde_json::{Value, json};
use witgate_fuzz::Random;

use crate::{
    grammar::Grammar,
    server::{SAMPLES, Server},
};

#[derive(Debug)]
pub(crate) struct Request {
    pub(crate) method: &'static str,
    pub(crate) path: String,
    pub(crate) body: Option<Value>,
}

impl Request {
    pub(crate) fn probe() -> Self {
        let body = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "probe"}});
        Self { method: "POST", path: "/api/v1/namespaces/default/configmaps".to_owned(), body: Some(body) }
    }

    /// The object of an update or a deletion is stored first.
    pub(crate) async fn generate(server: &Server, grammar: &Grammar, random: &mut Random) -> Self {
        let (kind, name) = (
            random.pick("Sample Sample Sample Sample Deployment ConfigMap Namespace"),
            server.cluster.unique("object"),
        );
        let path = match kind {
            "Sample" => SAMPLES,
            "Deployment" => "/apis/apps/v1/namespaces/default/deployments",
            "ConfigMap" => "/api/v1/namespaces/default/configmaps",
            _ => "/api/v1/namespaces",
        };
        let first = object(grammar, random, kind, &name);
        let (method, body) = match random.below(6) {
            0 => ("PATCH", Some(object(grammar, random, kind, &name))),
            1 => ("DELETE", None),
            _ => return Self { method: "POST", path: path.to_owned(), body: Some(first) },
        };
        server.store(path, &first).await.unwrap();
        Self { method, path: format!("{path}/{name}"), body }
    }
}

fn object(grammar: &Grammar, random: &mut Random, kind: &str, name: &str) -> Value {
    let labels = Value::from_iter(random.several(3, |random| (random.pick("a b c x.io/d"), random.pick("a b 1"))));
    let mut object = json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "labels": labels}});
    match kind {
        "Sample" => {
            object["apiVersion"] = json!("example.com/v1");
            object["spec"] = json!({"data": grammar.data(random), "replicas": random.json(0)});
        }
        "Deployment" => {
            let labels = json!({"app": name});
            let template = json!({"metadata": {"labels": labels}, "spec": {"containers": grammar.containers(random)}});
            object["apiVersion"] = json!("apps/v1");
            object["spec"] =
                json!({"replicas": random.below(4), "selector": {"matchLabels": labels}, "template": template});
        }
        "ConfigMap" => {
            object["data"] =
                Value::from_iter(random.several(3, |random| (random.pick("a b c"), grammar.sample(random, "text"))));
        }
        _ => {}
    }
    object
}
