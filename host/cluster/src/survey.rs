//! Reads how products are installed, for the verbs that compare or follow an installation.

use k8s_openapi::api::apps::v1::Deployment;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, ListParams},
};
use serde_json::{Value, json};

use crate::explain;

#[derive(Debug, thiserror::Error)]
#[error("cannot read {what}: {cause}")]
pub struct SurveyError {
    what: String,
    cause: String,
}

/// All objects of a kind, each with its type. A kind that is not served has none.
pub async fn list(client: &Client, resource: &ApiResource, params: &ListParams) -> Result<Vec<Value>, SurveyError> {
    let typed = |object: DynamicObject| {
        let mut object = json!(object);
        (object["apiVersion"], object["kind"]) = (json!(resource.api_version), json!(resource.kind));
        object
    };
    match Api::<DynamicObject>::all_with(client.clone(), resource).list(params).await {
        Ok(list) => Ok(list.into_iter().map(typed).collect()),
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(Vec::new()),
        Err(error) => Err(SurveyError { what: resource.plural.clone(), cause: explain(&error) }),
    }
}

/// witgate's Deployment in `namespace`, and its flags that start with `prefix`. Without one, those are the defaults.
pub async fn witgate<O: clap::Parser>(
    client: &Client,
    namespace: &str,
    prefix: &str,
) -> Result<(Option<Value>, O), SurveyError> {
    let own = ListParams::default().labels("app.kubernetes.io/name=witgate");
    let deployments = list(client, &ApiResource::erase::<Deployment>(&()), &own).await?;
    let deployment = deployments.into_iter().find(|own| own["metadata"]["namespace"] == namespace);
    let given = deployment.iter().flat_map(arguments).filter(|own| own.starts_with(prefix));
    let unreadable =
        |error: clap::Error| SurveyError { what: "witgate's flags".to_owned(), cause: error.kind().to_string() };
    let options = O::try_parse_from(["witgate"].into_iter().chain(given)).map_err(unreadable)?;
    Ok((deployment, options))
}

pub fn containers(deployment: &Value) -> impl Iterator<Item = &Value> {
    deployment["spec"]["template"]["spec"]["containers"].as_array().into_iter().flatten()
}

pub fn arguments(deployment: &Value) -> impl Iterator<Item = &str> {
    containers(deployment).filter_map(|container| container["args"].as_array()).flatten().filter_map(Value::as_str)
}
