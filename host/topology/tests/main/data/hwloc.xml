<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" cpuset="0x00000001,,0x00000003" nodeset="0x00000101">
    <object type="Package" cpuset="0x00000003" nodeset="0x00000001">
      <object type="NUMANode" os_index="0" cpuset="0x00000003" nodeset="0x00000001"/>
      <object type="L3Cache" depth="3" cache_size="1048576" cpuset="0x00000003"/>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[10-14]">
        <object type="Bridge" pci_busid="0000:10:01.0" pci_link_speed="8.000000">
          <object type="Bridge" pci_busid="0000:11:00.0" pci_link_speed="8.000000">
            <object type="Bridge" pci_busid="0000:12:00.0" pci_link_speed="16.000000">
              <object type="PCIDev" pci_busid="0000:13:00.0" pci_type="0302 [10de:0001]" pci_link_speed="16.000000">
                <object type="OSDev" gp_index="20" name="nvml0"/>
              </object>
            </object>
            <object type="Bridge" pci_busid="0000:12:04.0" pci_link_speed="16.000000">
              <object type="PCIDev" pci_busid="0000:14:00.0" pci_type="0200 [1d0f:efa1]" pci_link_speed="16.000000"/>
            </object>
          </object>
        </object>
      </object>
    </object>
    <object type="Package" cpuset="0x00000001,,0x0" nodeset="0x00000100">
      <object type="NUMANode" os_index="8" cpuset="0x00000001,,0x0" nodeset="0x00000100"/>
      <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[80-80]">
        <object type="PCIDev" pci_busid="0000:80:01.0" pci_type="0302 [10de:0001]" pci_link_speed="0.000000">
          <object type="OSDev" gp_index="21" name="nvml1"/>
        </object>
      </object>
    </object>
    <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[00-00]">
      <object type="PCIDev" pci_busid="0000:00:02.0" pci_type="0300 [1a03:2000]"/>
      <object type="PCIDev" pci_busid="0000:00:03.0" pci_type="0200 [8086:0001]"/>
    </object>
  </object>
  <distances2 type="NUMANode" nbobjs="2" name="NUMALatency" indexing="os">
    <indexes>0 8</indexes>
    <u64values>10 40 40 10</u64values>
  </distances2>
  <distances2 type="OSDev" nbobjs="2" name="NVLinkBandwidth" indexing="gp">
    <indexes>20 21</indexes>
    <u64values>1000000 75000</u64values>
    <u64values>75000 1000000</u64values>
  </distances2>
</topology>
