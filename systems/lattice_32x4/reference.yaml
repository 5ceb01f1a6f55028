system: system.yaml
method: A transfer matrix, exact to the digits given; the susceptibility from six million cluster draws; zeros by symmetry
values:  # [value, standard error]
  log_z: [115.031569, 0.000001]
  magnetization_squared: [3.215202, 0.000001]
  binder: [0.656385, 0.000001]
  susceptibility: [4.346, 0.015]
  magnetization: [0, 0]
  delta_f.minus: [0, 0]
