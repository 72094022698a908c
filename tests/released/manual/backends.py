import cera_wgpu as cw

print(cw.adapters())
plain = cw.Device(0, limits={"max-compute-workgroup-storage-size": 16384}, disable=["subgroups"])
print(cw.array([1.0, 2.0], device=plain).device)
