//! Counts the objects for the metrics.

use witgate_api::model::Language;
use witgate_controller::format::Mode;
use witgate_evaluate::PolicySet;
use witgate_semantics::objects::text;

use super::ControlLoop;
use crate::{
    kinds::Group,
    metrics::{Gauges, status},
};

const ACTIONS: [&str; 5] = ["deny", "dryrun", "warn", "scoped", "unrecognized"];
const COUNTED: [(Group, &str); 4] = [
    (Group::Templates, "gatekeeper_constraint_templates"),
    (Group::Mutations, "gatekeeper_mutators"),
    (Group::Expansion, "gatekeeper_expansion_templates"),
    (Group::ExternalData, "gatekeeper_providers"),
];

impl ControlLoop<'_> {
    /// Every series is there even at zero, since alerts compare with it.
    pub(super) fn gauges(&self) -> Gauges {
        let mut gauges = Gauges::default();
        for is_active in [true, false] {
            for (_, name) in COUNTED {
                gauges.add(name, &[status(is_active)], 0);
            }
            for action in ACTIONS {
                gauges.add("gatekeeper_constraints", &[("enforcement_action", action), status(is_active)], 0);
            }
        }
        for tracked in self.objects.values() {
            let status = status(tracked.revisions.failure().is_none());
            if let Some((_, name)) = COUNTED.iter().find(|(group, _)| *group == tracked.group) {
                gauges.add(name, &[status], 1);
            } else if tracked.group == Group::Constraints {
                let action = match text(&tracked.object, "/spec/enforcementAction") {
                    "" => "deny",
                    known if ACTIONS.contains(&known) => known,
                    _ => "unrecognized",
                };
                gauges.add("gatekeeper_constraints", &[("enforcement_action", action), status], 1);
            }
        }
        let templates = self.objects.values().filter_map(|tracked| tracked.template());
        let with_cel = templates.filter(|template| template.model.program.language == Language::Cel).count();
        let mutators = self.objects.values().filter(|tracked| tracked.group == Group::Mutations);
        let mutators = mutators.filter_map(|tracked| tracked.published.clone());
        let conflicting = PolicySet::new(mutators, Vec::new(), Default::default()).conflicts().len();
        let watched = self.synced.values().filter(|state| **state == Some(Ok(()))).count();
        gauges.add("gatekeeper_constraint_templates_with_cel", &[], with_cel);
        gauges.add("gatekeeper_mutator_conflicting_count", &[], conflicting);
        gauges.add("gatekeeper_watch_manager_intended_watch_gvk", &[], self.synced.len());
        gauges.add("gatekeeper_watch_manager_watched_gvk", &[], watched);
        for mode in [Mode::Observe, Mode::Enforce, Mode::Own] {
            gauges.add("witgate_gatekeeper_mode", &[("mode", mode.name())], usize::from(mode == self.mode));
        }
        gauges
    }
}
