//! Asks the API server whether a user may act as a ServiceAccount.

use std::collections::BTreeMap;

use k8s_openapi::api::{
    authentication::v1::UserInfo,
    authorization::v1::{ResourceAttributes, SubjectAccessReviewSpec},
};
use kube::Resource;
use witgate_api::{
    model::Id,
    resources::{ClusterWasmTemplate, InvalidSpec},
};
use witgate_cluster::{explain, names};
use witgate_lookups::WRITER;

use super::Refusal;
use crate::Services;

/// Each of `runners` is a policy or template with its `spec.serviceAccountName`.
pub async fn check_impersonation(
    services: &Services,
    user: &UserInfo,
    runners: Vec<(Id, Option<String>)>,
) -> Result<(), Refusal> {
    let account = |(id, named): (Id, Option<String>)| {
        let default = (id.kind == ClusterWasmTemplate::kind(&())).then(|| WRITER.to_owned());
        Some((named.or(default)?, id))
    };
    let accounts: BTreeMap<String, Id> = runners.into_iter().filter_map(account).collect();
    for (name, id) in accounts {
        if !names::is_subdomain(&name) {
            return Err(
                InvalidSpec::new("spec.serviceAccountName", format!("{name:?} cannot name a ServiceAccount")).into()
            );
        }
        let namespace = id.namespace.as_deref().unwrap_or(&services.namespace);
        let allowed = may_impersonate(services, user, namespace, &name).await;
        if !allowed.map_err(|error| Refusal::unavailable(format!("cannot check your rights: {}", explain(&error))))? {
            return Err(Refusal::forbidden(format!(
                "{id} runs as the ServiceAccount {namespace}/{name}, so whoever changes it or its module must be allowed \
                 to impersonate that account, and {} is not",
                user.username.as_deref().unwrap_or_default()
            )));
        }
    }
    Ok(())
}

async fn may_impersonate(services: &Services, user: &UserInfo, namespace: &str, name: &str) -> kube::Result<bool> {
    let attributes = ResourceAttributes {
        verb: Some("impersonate".to_owned()),
        resource: Some("serviceaccounts".to_owned()),
        namespace: Some(namespace.to_owned()),
        name: Some(name.to_owned()),
        ..ResourceAttributes::default()
    };
    let asked = SubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
    witgate_cluster::is_allowed(services.cluster.client(), user, asked).await
}
