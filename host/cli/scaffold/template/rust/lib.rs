use witgate_sdk::prelude::*;

/// The template's `spec.parameters`. witgate checks them against this type when the template is applied.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    /// How many Pods may be evicted at once. The default is 1.
    max_unavailable: Option<u32>,
}

template!(render, About::new("A PodDisruptionBudget for each Deployment").kind("apps", "Deployment"));

/// The objects land in the subject's namespace. Those that are no longer returned are deleted.
fn render(subject: &Subject, parameters: Parameters) -> Result<Vec<Value>> {
    let deployment: Value = subject.object()?;
    Ok(vec![json!({
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": subject.name()},
        "spec": {
            "maxUnavailable": parameters.max_unavailable.unwrap_or(1),
            "selector": deployment["spec"]["selector"],
        },
    })])
}

#[cfg(test)]
mod tests {
    use witgate_sdk::testing::Case;

    use super::*;

    #[test]
    fn the_budget_covers_the_deployments_pods() -> Result<()> {
        let selector = json!({"matchLabels": {"app": "web"}});
        let deployment = json!({"kind": "Deployment", "metadata": {"name": "web"}, "spec": {"selector": selector}});
        let objects = Case::new(deployment).parameters(json!({"maxUnavailable": 2})).render(render)?;
        assert_eq!(objects[0]["spec"], json!({"maxUnavailable": 2, "selector": selector}));
        Ok(())
    }
}
