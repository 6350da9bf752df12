//! Reads how witgate and other projects are installed, for the verbs that compare or follow an installation.

use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, ListParams},
};
use serde_json::{Value, json};
use witgate_cluster::{Cluster, explain};
use witgate_evaluate::Evaluator;
use witgate_semantics::kubernetes::items;

#[derive(Debug, thiserror::Error)]
#[error("cannot read {what}: {cause}")]
pub struct ReadError {
    what: String,
    cause: String,
}

/// witgate in a cluster, whether or not it is installed yet.
pub struct Installation {
    pub cluster: Cluster,
    pub evaluator: Evaluator,
    pub namespace: String,
    pub deployment: Option<Value>,
}

impl Installation {
    pub async fn read(cluster: Cluster, evaluator: Evaluator, namespace: &str) -> Result<Self, ReadError> {
        let labelled = ListParams::default().labels("app.kubernetes.io/name=witgate");
        let deployments = list(&cluster.client(), &ApiResource::erase::<Deployment>(&()), &labelled).await?;
        let deployment = deployments.into_iter().find(|deployment| deployment["metadata"]["namespace"] == namespace);
        Ok(Self { cluster, evaluator, namespace: namespace.to_owned(), deployment })
    }
}

/// All objects of a kind, each with its type. A kind that is not served has none.
pub async fn list(client: &Client, resource: &ApiResource, params: &ListParams) -> Result<Vec<Value>, ReadError> {
    let typed = |object: DynamicObject| {
        let mut object = json!(object);
        object["apiVersion"] = json!(resource.api_version);
        object["kind"] = json!(resource.kind);
        object
    };
    match Api::<DynamicObject>::all_with(client.clone(), resource).list(params).await {
        Ok(list) => Ok(list.into_iter().map(typed).collect()),
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(Vec::new()),
        Err(error) => Err(ReadError { what: resource.plural.clone(), cause: explain(&error) }),
    }
}

pub fn containers(deployment: &Value) -> impl Iterator<Item = &Value> {
    items(&deployment["spec"]["template"]["spec"]["containers"])
}

pub fn arguments(deployment: &Value) -> impl Iterator<Item = &str> {
    containers(deployment).flat_map(|container| items(&container["args"])).filter_map(Value::as_str)
}
