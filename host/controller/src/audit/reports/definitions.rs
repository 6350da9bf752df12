//! The CRDs of `openreports.io/v1alpha1`. Other tools share them, so one that another has written is left as it is.

use kube::{api::ApiResource, core::GroupVersionKind};
use serde_json::{Value, json};
use tokio::sync::watch;
use witgate_cluster::Account;
use witgate_reconcile::{Keeper, definitions};

use super::GROUP;

const VERSION: &str = "v1alpha1";
const RESULTS: [&str; 5] = ["pass", "fail", "warn", "error", "skip"];

#[derive(Clone, Copy)]
pub(super) enum ReportKind {
    Namespaced,
    Cluster,
}

impl ReportKind {
    pub(super) fn of(namespace: Option<&str>) -> Self {
        if namespace.is_some() { Self::Namespaced } else { Self::Cluster }
    }

    /// The kind, its plural and its scope.
    fn names(self) -> [&'static str; 3] {
        match self {
            Self::Namespaced => ["Report", "reports", "Namespaced"],
            Self::Cluster => ["ClusterReport", "clusterreports", "Cluster"],
        }
    }

    pub(super) fn resource(self) -> ApiResource {
        let [kind, plural, _] = self.names();
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(GROUP, VERSION, kind), plural)
    }

    fn definition(self) -> Value {
        let [kind, plural, scope] = self.names();
        let count = |name| json!({"name": name, "type": "integer", "jsonPath": format!(".summary.{name}")});
        let age = json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"});
        let columns: Value = RESULTS.into_iter().map(count).chain([age]).collect();
        let version = json!({
            "name": VERSION, "served": true, "storage": true,
            "schema": {"openAPIV3Schema": schema()}, "additionalPrinterColumns": columns,
        });
        json!({"spec": {"group": GROUP, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [version]}})
    }
}

/// Returns once both kinds are served. They are installed again for as long as the keepers are held.
pub(super) async fn install(account: &Account) -> Vec<Keeper> {
    let mut keepers = Vec::new();
    for kind in [ReportKind::Namespaced, ReportKind::Cluster] {
        let kept = definitions::shared(format!("{}.{GROUP}", kind.resource().plural));
        let (served, mut is_served) = watch::channel(false);
        let wanted = move |(): &(), live: Option<&Value>| {
            served.send_replace(live.is_some_and(definitions::is_established));
            live.is_none_or(definitions::is_ours_alone).then(|| kind.definition())
        };
        keepers.push(Keeper::spawn(account, kept, watch::channel(()).1, wanted));
        drop(is_served.wait_for(|is| *is).await);
    }
    keepers
}

/// It has the fields that witgate does not write too, since other tools may.
fn schema() -> Value {
    let typed = |name: &str, description: &str| json!({"type": name, "description": description});
    let object =
        |description: &str, properties| json!({"type": "object", "description": description, "properties": properties});
    let list = |description: &str, items| json!({"type": "array", "description": description, "items": items});
    let open = |description: &str| json!({"type": "object", "description": description, "x-kubernetes-preserve-unknown-fields": true});
    let verdict = json!({"type": "string", "description": "How it came out.", "enum": RESULTS});
    let time = json!({"seconds": typed("integer", "Since 1970."), "nanos": typed("integer", "Within that second.")});
    let result = json!({
        "source": typed("string", "The tool that found this."),
        "policy": typed("string", "The policy's name."),
        "rule": typed("string", "A part of the policy."),
        "category": typed("string", "A group of policies. For witgate, the policy's kind."),
        "severity": {"type": "string", "description": "How much it matters.", "enum": ["critical", "high", "medium", "low", "info"]},
        "timestamp": object("When it was found.", time),
        "result": verdict,
        "scored": typed("boolean", "Whether it counts towards a score."),
        "resources": list("The objects that it is about.", open("A reference to an object.")),
        "resourceSelector": open("Selects the objects that it is about by their labels."),
        "message": typed("string", "What the policy said."),
        "properties": {"type": "object", "description": "Further facts. For witgate, action and waiver.", "additionalProperties": {"type": "string"}},
    });
    let counts = RESULTS.into_iter().map(|name| (name, typed("integer", &format!("Results that say {name}."))));
    let limits = json!({
        "maxResults": typed("integer", "The most results that the report holds."),
        "statusFilter": list("The only sorts of result that the report holds.", verdict.clone()),
    });
    let fields = json!({
        "source": typed("string", "The tool that wrote the report."),
        "scope": open("A reference to the object that all results are about."),
        "scopeSelector": open("Selects the objects that all results are about by their labels."),
        "configuration": object("How the report was made.", json!({"limits": object("What it leaves out.", limits)})),
        "summary": object("How many results there are of each sort.", counts.collect()),
        "results": list("What was found.", object("One policy's word on some objects.", result)),
    });
    object("What policies say of objects that exist.", fields)
}
