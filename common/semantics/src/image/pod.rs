//! The images and the pull secrets of a Pod, or of a workload's Pod template.

use serde::Deserialize;

use super::LONGEST_LIST;
use crate::names;

/// Where the kubelet would find the credentials for a Pod's images. All are in the Pod's namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PullSecrets {
    pub names: Vec<String>,
    /// For a template that names no Secret: the ServiceAccount whose pull secrets the API server will give its Pods.
    pub service_account: Option<String>,
}

/// A Pod's spec, or anything on the way to one.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodSpec {
    request: Option<Box<Self>>,
    object: Option<Box<Self>>,
    spec: Option<Box<Self>>,
    job_template: Option<Box<Self>>,
    template: Option<Box<Self>>,
    containers: Option<Vec<Container>>,
    init_containers: Option<Vec<Container>>,
    ephemeral_containers: Option<Vec<Container>>,
    volumes: Option<Vec<Volume>>,
    image_pull_secrets: Option<Vec<Named>>,
    service_account_name: Option<String>,
    #[serde(skip)]
    is_template: bool,
}

#[derive(Deserialize)]
struct Container {
    image: Option<String>,
}

#[derive(Deserialize)]
struct Volume {
    image: Option<ImageSource>,
}

#[derive(Deserialize)]
struct ImageSource {
    reference: Option<String>,
}

#[derive(Deserialize)]
struct Named {
    name: Option<String>,
}

impl PodSpec {
    /// From an object, an AdmissionRequest or an AdmissionReview. It is empty where that has no Pod spec.
    pub fn within(json: &str) -> Self {
        let mut found: Self = serde_json::from_str(json).unwrap_or_default();
        while found.containers.is_none() {
            let is_template = found.is_template || found.template.is_some();
            let inner = found.request.or(found.object).or(found.job_template).or(found.template).or(found.spec);
            let Some(inner) = inner else { return Self::default() };
            found = Self { is_template, ..*inner };
        }
        found
    }

    pub fn images(&self) -> impl Iterator<Item = &str> {
        let lists = [&self.containers, &self.init_containers, &self.ephemeral_containers];
        let of_containers = lists.into_iter().flatten().flatten().filter_map(|container| container.image.as_deref());
        of_containers
            .chain(self.volumes.iter().flatten().filter_map(|volume| volume.image.as_ref()?.reference.as_deref()))
    }

    pub fn pull_secrets(self) -> PullSecrets {
        let names = first_names(self.image_pull_secrets);
        let account = self.service_account_name.filter(|name| !name.is_empty()).unwrap_or_else(|| "default".to_owned());
        let inherits = self.is_template && names.is_empty() && names::is_subdomain(&account);
        PullSecrets { names, service_account: inherits.then_some(account) }
    }
}

impl PullSecrets {
    /// The names in the JSON of a ServiceAccount.
    pub fn of_service_account(json: &str) -> Vec<String> {
        first_names(serde_json::from_str::<PodSpec>(json).unwrap_or_default().image_pull_secrets)
    }
}

/// Each may cost a request to the API server, and a Pod can list any number.
fn first_names(secrets: Option<Vec<Named>>) -> Vec<String> {
    let names = secrets.into_iter().flatten().filter_map(|secret| secret.name);
    names.filter(|name| names::is_subdomain(name)).take(LONGEST_LIST).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_a_template_without_pull_secrets_takes_those_of_its_service_account() {
        let found = |object: Value| {
            let PullSecrets { names, service_account } = PodSpec::within(&object.to_string()).pull_secrets();
            (names.join(" "), service_account.unwrap_or_default())
        };
        let bare = json!({"spec": {"containers": []}});
        let named = json!({"spec": {"containers": [], "imagePullSecrets": [{"name": "a"}, {"name": "../b"}, {}]}});
        let of_account = json!({"spec": {"containers": [], "serviceAccountName": "web"}});
        for (object, names, account) in [
            (json!({"object": named, "oldObject": bare}), "a", ""),
            (of_account.clone(), "", ""),
            (json!({"spec": {"template": bare}}), "", "default"),
            (json!({"spec": {"template": named}}), "a", ""),
            (json!({"spec": {"jobTemplate": {"spec": {"template": of_account}}}}), "", "web"),
            (json!({"spec": {"template": "text"}}), "", ""),
            (json!({"imagePullSecrets": [{"name": "a"}]}), "", ""),
        ] {
            assert_eq!(found(object.clone()), (names.to_owned(), account.to_owned()), "{object}");
        }
    }
}
