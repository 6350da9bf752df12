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
    invocation::{Invocation, Step},
    stdio,
};

/// Prints nothing unless all render: partial output, piped into a pruning apply, would delete the rest.
pub(crate) fn render_all(invocation: &Invocation) -> Result<()> {
    let wanted =
        invocation.objects.iter().filter(|it| invocation.is_for(group_of(text(it, "/apiVersion")), text(it, "/kind")));
    let mut subjects: Vec<_> =
        wanted.rev().map(|it| invocation.files.as_stored(it, &invocation.options.namespace)).collect();
    // Of two with one identity, the later counts.
    let mut seen = HashSet::new();
    subjects.retain(|subject| seen.insert(describe(subject)));
    if subjects.is_empty() {
        invocation.warn_of_no_match();
    }
    let mut objects = Vec::new();
    for subject in subjects.iter().rev() {
        objects.extend(
            render(invocation, subject).map_err(|cause| format!("rendering for {}: {cause}", describe(subject)))?,
        );
    }
    if invocation.options.as_json {
        return stdio::print(&format!("{:#}\n", Value::Array(objects)));
    }
    stdio::print(&objects.iter().map(witgate_yaml::to_string).collect::<Vec<_>>().join("---\n"))
}

fn render(invocation: &Invocation, subject: &Value) -> Result<Vec<Value>> {
    let (input, home) = (subject.to_string(), home_of(subject));
    let texts = invocation.call_guest(home, None, |answers| {
        Ok(match bindings::render(&input, &invocation.parameters, answers)? {
            RenderStep::Done(objects) => Step::Done(objects),
            RenderStep::Needs(queries) => Step::Needs(queries),
        })
    });
    let texts = texts.map_err(|failure| format!("the template {failure}"))?;
    let printed = Printed::read(&texts, &invocation.limits).map_err(|error| error.to_string())?;
    let types = printed.types().into_iter();
    let namespaced: Vec<_> = types.map(|(api_version, kind)| invocation.files.namespaced(api_version, kind)).collect();
    let reach = if invocation.options.other_namespaces {
        Reach::Anywhere
    } else {
        Reach::Subject { opt_in: "--allow-other-namespaces" }
    };
    printed.into_placed(&namespaced, reach, home, None).map_err(|error| error.to_string())
}
