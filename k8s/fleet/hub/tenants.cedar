// Cedar refuses all that no rule permits.

@id("own-namespace")
permit (principal, action == Forebay::Action::"deploy-inference", resource)
when { principal in resource.tenant };

// The first two could rewrite this file anyway.
@id("administrators")
permit (principal, action == Forebay::Action::"deploy-inference", resource)
when {
  principal in [
    Forebay::Group::"system:masters",
    Forebay::Group::"kubeadm:cluster-admins",
    Forebay::Group::"forebay:platform"
  ]
};
