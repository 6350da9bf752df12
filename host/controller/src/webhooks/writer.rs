//! Fills in what the chart leaves out of its webhook configurations: whom they trust, the paths that they
//! call, and what they send.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::future::select_all;
use serde_json::{Value, json};
use tokio::sync::watch;
use witgate_reconcile::{FixedObject, Keeper, KeeperState, Problem};

use super::{Configuration, Configurations, entries, path_of, route, rules::EntryRules};
use crate::{Services, format::GuardedKinds, publish};

/// How GKE Autopilot refuses a configuration for its rules.
const RULES_REFUSED: &str = "not allowed in webhook rules";
/// Marks a configuration that has had that answer, so that all replicas expect its restricted rules from then on.
const RESTRICTED: &str = "witgate.dev/restricted-rules";

/// The rules of each enforcing entry, by the entry's route.
pub(super) type RulesByRoute = BTreeMap<String, EntryRules>;

#[derive(PartialEq)]
struct Wanted {
    /// The authorities to trust, as PEM.
    bundle: String,
    password: String,
    /// `None` until the policies are known. Writing sooner would empty the rules at each restart.
    rules: Option<Arc<RulesByRoute>>,
    guarded_kinds: BTreeMap<&'static str, GuardedKinds>,
    /// The configurations whose rules the cluster has refused.
    refused: BTreeSet<Configuration>,
}

/// Writes while this replica holds the lease. Without `rules`, it leaves the enforcing configurations as they are.
/// `write_problem` says why the rules cannot be written, if they cannot.
pub(super) async fn run(
    Services { cluster, mut leader, guarded_kinds, tls, .. }: Services,
    mut rules: watch::Receiver<Option<Arc<RulesByRoute>>>,
    write_problem: watch::Sender<Option<Problem>>,
) {
    let input = watch::Sender::new(None::<Wanted>);
    let keepers = Configuration::ALL.map(|configuration| {
        let (resource, name) = (configuration.resource(), configuration.name.to_owned());
        let kept = FixedObject { resource, namespace: None, name, create: false, retained_fields: None };
        let fields = move |wanted: &Option<Wanted>, live: Option<&Value>| wanted.as_ref()?.of(configuration, live?);
        Keeper::spawn(cluster.account(), kept, input.subscribe(), fields)
    });
    let mut states = keepers.each_ref().map(Keeper::state);
    let mut guarded_kinds = guarded_kinds.subscribe();
    let mut bundle = tls.bundle.subscribe();
    let mut password = tls.password.subscribe();
    let mut refused = BTreeSet::new();
    loop {
        let mut first_problem = None;
        for (configuration, state) in Configuration::ALL.into_iter().zip(&mut states) {
            if let KeeperState::Failed(problem) = &*state.borrow_and_update()
                && configuration.enforces()
            {
                first_problem.get_or_insert_with(|| problem.clone());
                // One refused rule would hold back its configuration's other rules, its authority and its password.
                if problem.message.contains(RULES_REFUSED) && refused.insert(configuration) {
                    tracing::info!(%problem, "writing the webhook rules without wildcards and refused resources");
                }
            }
        }
        write_problem.send_replace(first_problem);
        let wanted = Wanted {
            bundle: bundle.borrow().clone(),
            password: password.borrow().clone(),
            rules: rules.borrow().clone(),
            guarded_kinds: guarded_kinds.borrow().clone(),
            refused: refused.clone(),
        };
        let is_known = !wanted.bundle.is_empty() && !wanted.password.is_empty();
        publish(&input, (*leader.borrow() && is_known).then_some(wanted));
        tokio::select! {
            Ok(()) = leader.changed() => {}
            Ok(()) = bundle.changed() => {}
            Ok(()) = password.changed() => {}
            Ok(()) = rules.changed() => {}
            Ok(()) = guarded_kinds.changed() => {}
            (Ok(()), ..) = select_all(states.iter_mut().map(|state| Box::pin(state.changed()))) => {}
            else => return,
        }
    }
}

impl Wanted {
    /// The entries are the chart's: this adds to those that exist, and makes none.
    fn of(&self, configuration: Configuration, live: &Value) -> Option<Value> {
        let rules = if configuration.enforces() { Some(self.rules.as_ref()?) } else { None };
        let bundle = BASE64_STANDARD.encode(&self.bundle);
        let is_restricted = self.refused.contains(&configuration) || is_restricted(live);
        let fields_of = |entry: &Value| {
            let route = route(entry);
            let path = format!("/{}{}", self.password, path_of(&route));
            let client_config = json!({"caBundle": bundle, "service": {"path": path}});
            let mut fields = json!({"name": entry["name"], "clientConfig": client_config});
            if let Some(entry_rules) = rules.and_then(|rules| rules.get(&route)) {
                entry_rules.write_into(&mut fields, is_restricted);
            }
            if let Some(rules) = self.guard_rules(&route, entry) {
                fields["rules"] = rules;
            }
            fields
        };
        let mut fields = json!({"webhooks": entries(live).map(fields_of).collect::<Value>()});
        if is_restricted {
            fields["metadata"]["annotations"][RESTRICTED] = json!("true");
        }
        Some(fields)
    }

    /// `None` leaves the rules of the entry to the chart.
    fn guard_rules(&self, route: &str, entry: &Value) -> Option<Value> {
        let GuardedKinds::These(kinds) = self.guarded_kinds.get(route)? else { return entry.get("rules").cloned() };
        let groups: BTreeSet<_> = kinds.iter().map(|kind| kind.group).collect();
        let resources: Vec<_> = kinds.iter().map(|kind| kind.plural).collect();
        let rule = json!({
            "apiGroups": groups, "apiVersions": ["*"], "resources": resources,
            "operations": ["CREATE", "UPDATE"], "scope": "*",
        });
        (!kinds.is_empty()).then(|| json!([rule]))
    }
}

/// Whether the API server has `rules`, or `None` if enforcement is switched off.
pub(super) fn are_stored(rules: &RulesByRoute, stored: &Configurations) -> Option<bool> {
    let enforcing = Configuration::ALL.into_iter().filter(|configuration| configuration.enforces());
    let live: Vec<_> = enforcing.map(|configuration| stored.0.get(&configuration)).collect::<Option<_>>()?;
    let by_route = |live| entries(live).map(move |entry| (route(entry), (entry, is_restricted(live))));
    let live: BTreeMap<_, _> = live.into_iter().flat_map(by_route).collect();
    let wanted: Vec<_> =
        rules.iter().map(|(route, entry_rules)| Some((entry_rules, live.get(route)?))).collect::<Option<_>>()?;
    Some(wanted.iter().all(|(entry_rules, (entry, is_restricted))| entry_rules.is_in(entry, *is_restricted)))
}

pub(super) fn is_restricted(configuration: &Value) -> bool {
    configuration["metadata"]["annotations"][RESTRICTED] == "true"
}
