//! What a format implements in order to run in a cluster. Its pure half is [`witgate_api::format::Format`].

use std::sync::Arc;

use futures::future::{BoxFuture, LocalBoxFuture};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, ListParams},
    core::GroupVersionKind,
};
use prometheus_client::registry::Registry;
use serde_json::Value;
use witgate_api::{
    format::{Format, Formats, Kind, Role},
    model::{Exclusions, Program, Settings},
};
use witgate_evaluate::{Evaluator, Found, LoadedPolicy, Lookup};
use witgate_reconcile::definitions;
use witgate_semantics::kubernetes::{items, text};
use witgate_webhook::{Answered, Route};

use crate::{
    Services,
    installation::{Installation, ReadError},
    migration::Report,
    templating::TemplateKind,
};

pub trait ClusterFormat: Format {
    /// What serves the format's kinds in one replica.
    fn controller(&self, services: &Services) -> Arc<dyn FormatController>;

    /// The kinds that the template controller serves while they are in [`Services::served_template_kinds`].
    fn template_kinds(&self) -> Vec<Arc<dyn TemplateKind>> {
        Vec::new()
    }

    /// For `witgate migrate check`. It only reads.
    fn check_migration<'a>(&'a self, installation: &'a Installation) -> LocalBoxFuture<'a, Result<Report, ReadError>>;

    /// For `witgate export`. `stored` are the objects of the format's policy and support kinds, in the table's order.
    /// `namespace` is witgate's own.
    fn export<'a>(&'a self, _stored: &'a [Value], _: &'a Evaluator, _namespace: &'a str) -> BoxFuture<'a, Export> {
        Box::pin(async { Export::default() })
    }
}

pub trait FormatController: Send + Sync {
    /// Follows the format's kinds for ever. It puts what they mean into the channels of [`Services`].
    fn run(self: Arc<Self>) -> BoxFuture<'static, ()>;

    /// The webhook paths that check writes to the format's kinds.
    fn routes(self: Arc<Self>) -> Vec<Arc<dyn Route>>;

    fn register_metrics(&self, _: &mut Registry) {}

    /// Called on the path of every admission request.
    fn count_request(&self, _: &Answered) {}

    /// Answers a lookup that is not for the API server.
    fn external_data<'a>(&'a self, _: &'a Lookup) -> Option<BoxFuture<'a, Found>> {
        None
    }
}

/// A format's policies, which join witgate's own in one set. The format loads them and writes their status.
#[derive(Clone, Default)]
pub struct FormatPolicies {
    /// What the policies are still waiting for. No set is published before this is `None`, which it then stays.
    pub awaited: Option<String>,
    pub policies: Vec<FormatPolicy>,
    pub exclusions: Exclusions,
}

#[derive(Clone)]
pub struct FormatPolicy {
    pub policy: Arc<LoadedPolicy>,
    /// The API version and UID of the policy's object, which gets its Events.
    pub api_version: String,
    pub uid: Option<String>,
}

/// What the API server sends to a format's guard, where that depends on what the controller finds in the cluster.
#[derive(Clone, PartialEq)]
pub enum GuardedKinds {
    /// The webhook entry keeps the rules that it has.
    Undecided,
    These(Vec<&'static Kind>),
}

/// A format's stored objects, as files.
#[derive(Default)]
pub struct Export {
    /// One for each stored object.
    pub objects: Vec<Exported>,
    /// How many of the objects judge or change requests.
    pub policies: usize,
    /// The source code among them, whose lookups the export must hold.
    pub programs: Vec<Arc<Program>>,
    pub settings: Settings,
    pub warning: Option<&'static str>,
}

pub enum Exported {
    /// The spec that is in force.
    InForce(Value),
    /// A policy that has never loaded, and why.
    Failing(String),
    /// Why it cannot run from a file.
    LeftOut(String),
    NoEffect,
}

/// How far witgate has taken over another project's kinds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Mode {
    /// Does not read the kinds
    #[default]
    Off,
    /// Reports on them, but enforces and writes none
    Observe,
    /// Enforces them too, and leaves their CRDs and status to the other product
    Enforce,
    /// Writes their CRDs and status too
    Own,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Observe => "observe",
            Self::Enforce => "enforce",
            Self::Own => "own",
        }
    }
}

/// The kind that an established CRD serves, in its stored version, and the CRD's entry for that version.
pub fn stored_version(crd: &Value) -> Option<(ApiResource, &Value)> {
    let spec = &crd["spec"];
    let served = items(&spec["versions"]).filter(|version| version["served"] == true);
    let version = served.max_by_key(|version| version["storage"] == true)?;
    let kind = GroupVersionKind::gvk(text(&spec["group"]), text(&version["name"]), text(&spec["names"]["kind"]));
    let resource = ApiResource::from_gvk_with_plural(&kind, text(&spec["names"]["plural"]));
    definitions::is_established(crd).then_some((resource, version))
}

/// The kinds of other projects that a cluster has and witgate reads.
pub async fn served_kinds(client: &Client, formats: &Formats) -> kube::Result<Vec<ApiResource>> {
    let crds = Api::<DynamicObject>::all_with(client.clone(), &definitions::resource());
    let crds: Vec<_> = crds.list(&ListParams::default()).await?.into_iter().map(|crd| crd.data).collect();
    let is_read = |ApiResource { group, kind, .. }: &ApiResource| {
        formats.of(group, kind).is_some() && formats.role(group, kind) != Some(Role::Unread)
    };
    Ok(crds.iter().filter_map(stored_version).map(|(resource, _)| resource).filter(is_read).collect())
}
