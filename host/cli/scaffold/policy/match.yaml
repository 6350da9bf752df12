  match:
    kinds: [{apiGroups: [""], kinds: [Pod]}]
