//! Tenants share a webhook entry, whose rules hold what any of them needs. A match condition takes the rest away again,
//! so that one tenant's policies never decide what another is refused while no replica answers.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use serde_json::{Value, json};
use witgate_api::resources::Operation;

/// The API server compiles no more than 100,000 characters. Namespaces that do not fit are sent all of the rules.
const LONGEST_EXPRESSION: usize = 90_000;

/// Groups, resources without their subresource, and operations. A group or resource may be `*`.
pub(super) type Requests<'a> = BTreeSet<(&'a str, String, Operation)>;

/// Takes namespaces by what they need. `None` where all need the same.
pub(super) fn tenant_condition(name: &str, needs: &BTreeMap<Requests, Vec<&str>>) -> Option<Value> {
    let all: BTreeSet<_> = needs.keys().flatten().filter(|(_, resource, _)| resource != "*").collect();
    let mut needs: Vec<_> = needs.iter().collect();
    needs.sort_by_key(|(_, namespaces)| Reverse(namespaces.len()));
    let requested = "request.operation + ' ' + request.resource.group + '/' + request.resource.resource";
    let (mut clauses, mut length) = (Vec::new(), 0);
    for (needed, namespaces) in needs {
        let is_needed = |(group, resource, operation): &(&str, String, Operation)| {
            let covers = |pattern: &str, name: &str| pattern == "*" || pattern == name;
            needed.iter().any(|need| covers(need.0, group) && covers(&need.1, resource) && need.2 == *operation)
        };
        let others = all.iter().filter(|request| !is_needed(request));
        let others: Vec<_> =
            others.map(|(group, resource, operation)| format!("{} {group}/{resource}", operation.name())).collect();
        let clause = format!("!(request.namespace in {} && {requested} in {})", json!(namespaces), json!(others));
        if !others.is_empty() && length + clause.len() <= LONGEST_EXPRESSION {
            length += clause.len() + " && ".len();
            clauses.push(clause);
        }
    }
    (!clauses.is_empty()).then(|| json!({"name": name, "expression": clauses.join(" && ")}))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn creating<'a>(resources: &[(&'a str, &str)]) -> Requests<'a> {
        resources.iter().map(|(group, resource)| (*group, (*resource).to_owned(), Operation::Create)).collect()
    }

    #[test]
    fn nothing_that_a_wildcard_needs_is_taken_away() {
        let needs = [(creating(&[("x.io", "*")]), vec!["a"]), (creating(&[("x.io", "mice"), ("", "pods")]), vec!["b"])];
        let condition = tenant_condition("apart", &needs.into()).unwrap();
        let expression = condition["expression"].as_str().unwrap();
        assert!(expression.starts_with(r#"!(request.namespace in ["a"] && "#), "{expression}");
        assert!(expression.ends_with(r#" in ["CREATE /pods"])"#) && !expression.contains("mice"), "{expression}");
    }

    #[test]
    fn the_expression_stays_within_what_the_api_server_compiles() {
        let names: Vec<_> = (0..300).map(|number| format!("tenant-{number}")).collect();
        let needs = names.iter().map(|name| (creating(&[("", name.as_str())]), vec![name.as_str()])).collect();
        let length = tenant_condition("apart", &needs).unwrap()["expression"].as_str().unwrap().len();
        assert!((LONGEST_EXPRESSION / 2..=LONGEST_EXPRESSION).contains(&length));
    }
}
