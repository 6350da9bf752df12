//! Renders the template for each subject.

use std::collections::HashSet;

use serde_json::Value;
use witgate_semantics::{
    names::group_of,
    objects::{describe, text},
    output::{Printed, Reach, home_of},
};

use crate::{
    Result,
    bindings::{self, RenderStep},
    scene::{Scene, Step},
    stdio,
};

/// Prints nothing unless all render: partial output, piped into a pruning apply, would delete the rest.
pub(crate) fn render_all(scene: &Scene) -> Result<()> {
    let wanted = scene.objects.iter().filter(|it| scene.is_for(group_of(text(it, "/apiVersion")), text(it, "/kind")));
    let mut subjects: Vec<_> = wanted.rev().map(|it| scene.files.as_stored(it, &scene.options.namespace)).collect();
    // Of two with one identity, the later counts.
    let mut seen = HashSet::new();
    subjects.retain(|subject| seen.insert(describe(subject)));
    if subjects.is_empty() {
        scene.warn_of_no_match();
    }
    let mut objects = Vec::new();
    for subject in subjects.iter().rev() {
        objects
            .extend(render(scene, subject).map_err(|cause| format!("rendering for {}: {cause}", describe(subject)))?);
    }
    stdio::print(&match scene.options.as_json {
        true => format!("{:#}\n", Value::Array(objects)),
        false => objects.iter().map(witgate_yaml::to_string).collect::<Vec<_>>().join("---\n"),
    })
}

fn render(scene: &Scene, subject: &Value) -> Result<Vec<Value>> {
    let (input, home) = (subject.to_string(), home_of(subject));
    let texts = scene.converse(home, |answers| {
        Ok(match bindings::render(&input, &scene.parameters, answers)? {
            RenderStep::Done(objects) => Step::Done(objects),
            RenderStep::Needs(queries) => Step::Needs(queries),
        })
    });
    let texts = texts.map_err(|failure| format!("the template {failure}"))?;
    let printed = Printed::read(&texts, &scene.limits).map_err(|error| error.to_string())?;
    let types = printed.types().into_iter();
    let namespaced: Vec<_> = types.map(|(api_version, kind)| scene.files.namespaced(api_version, kind)).collect();
    let reach = if scene.options.other_namespaces { Reach::Anywhere } else { Reach::Subject };
    let refused = |error: witgate_semantics::output::Error| {
        error.to_string().replace("spec.allowOtherNamespaces", "--allow-other-namespaces")
    };
    printed.settle(&namespaced, reach, home, None).map_err(refused)
}
