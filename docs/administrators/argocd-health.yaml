# A patch for the ConfigMap argocd-cm. Wildcards work only under this key.
data:
  resource.customizations: |
    witgate.dev/*:
      health.lua: |
        -- Argo CD runs this without Lua's string library.
        local judged = {
          WasmPolicy = true, WasmTemplate = true, WasmModule = true,
          ClusterWasmPolicy = true, ClusterWasmTemplate = true, ClusterWasmModule = true,
        }
        if not judged[obj.kind] then
          return { status = "Healthy" }
        end
        for _, condition in ipairs(obj.status and obj.status.conditions or {}) do
          if condition.type == "Ready" and condition.observedGeneration == obj.metadata.generation then
            local waiting = { Paused = "Suspended", Progressing = "Progressing" }
            local status = condition.status == "True" and "Healthy" or waiting[condition.reason] or "Degraded"
            return { status = status, message = condition.message }
          end
        end
        return { status = "Progressing", message = "witgate has not seen this generation yet" }
